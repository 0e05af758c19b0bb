// Once there is a file: the form, what the model would get, a trial, and the start.

import { batchPath, here, link, remember } from "./address.js";
import { newId, post, postOnce } from "./api.js";
import { batchForm, likelyUse, rowsBody } from "./batch-form.js";
import { debounced, h, holdFocus, latest, patch } from "./dom.js";
import { live } from "./live.js";
import { button, card, loading, notice, problemWith } from "./parts.js";
import { checkedRows } from "./preview.js";
import { FormError } from "./settings.js";
import { digestOf, forgetTrial, removeTrial, trialFields, trialResults } from "./trial.js";

const WINDOW = "365d"; // the longest; a batch from the command line has no deadline either

export function editor({ file, encoding, records, models, signal }) {
  const nearby = h(".nearby", { "aria-hidden": "true" }); // on a phone, the check is far below
  const form = batchForm({ file, records, models, values: here().query, problem: nearby });
  const body = () => rowsBody(new FormData(form), file, encoding);
  const [problem, trial, place] = [h("div"), h("div"), { at: 0 }];
  const outdated = h("div");
  const nextTrial = latest(signal);
  let results = null;

  const check = live({
    signal,
    waiting: "Rendering the prompt. The first time, the model's tokenizer has to load…",
    async load(its) {
      try {
        const asked = body();
        return asked && (await post("/batches/check", asked, its));
      } catch (error) {
        if (error instanceof FormError || error.status === 400) return error;
        throw error;
      }
    },
    draw(found) {
      const isRefused = found instanceof Error;
      const noneRuns = found?.data?.every((row) => row.error) && found.data[0]?.error;
      const cause = isRefused ? found : noneRuns;
      const refusal = () => cause && notice("bad", "The rows cannot be made", cause.message);
      patch(nearby, refusal());
      if (isRefused) return refusal();
      return found
        ? checkedRows(found, place, () => check.redraw())
        : h("p.quiet", "Write a prompt, and its first rows appear here.");
    },
  });

  function keep() {
    const values = new FormData(form); // it leaves out a box that is not ticked
    const isLikely = values.get("use") === likelyUse(file.filename, records.data);
    const use = !isLikely && values.get("use"); // or the next file is judged afresh
    remember({ ...Object.fromEntries(values), use, confidence: values.get("confidence") });
    results?.redraw(); // its rows link back to this form
  }

  function markIfOld() {
    const isOld = results && here().query.get("tried") !== digestOf(form);
    patch(outdated, isOld && notice("warn", "These answers are from before your last change"));
  }

  function onEdit() {
    keep();
    check.restart();
  }

  form.addEventListener("input", debounced(onEdit, signal, 400));
  form.addEventListener("input", markIfOld);
  form.addEventListener("change", keep, { signal });

  async function create(press, more) {
    const asked = body();
    if (!asked) throw new FormError("Write a prompt first.");
    if (!form.reportValidity()) throw new FormError("A setting is out of range.");
    keep();
    const { data } = await post("/batches/check", asked);
    const runnable = data.find((row) => !row.error);
    if (!runnable) throw new FormError("None of the first rows can run.");
    const cache = new FormData(form).get("cache").trim() || null;
    const given = { endpoint: runnable.url, completion_window: WINDOW, cache };
    const batch = await createOnce(press, { ...asked, ...given, ...more });
    if (!signal.aborted) forgetTrial();
    return batch;
  }

  function showTrial() {
    const id = here().query.get("trial");
    results = id && trialResults(id, nextTrial());
    if (results) trial.replaceChildren(results.element);
    markIfOld();
  }

  const attempt = (action) => async () => {
    const restoreFocus = holdFocus();
    for (const each of buttons) each.disabled = true;
    patch(problem, loading("Checking the rows…"));
    await action().then(
      () => patch(problem),
      (error) => patch(problem, problemWith(error)),
    );
    for (const each of buttons) each.disabled = false;
    restoreFocus();
  };

  async function tryRows() {
    const tried = digestOf(form);
    const { id } = await create("trying", trialFields(file.filename));
    if (signal.aborted) return removeTrial(id);
    remember({ trial: id, tried });
    showTrial();
  }

  async function start() {
    const name = new FormData(form).get("name");
    const { id } = await create("starting", name ? { metadata: { name } } : {});
    if (!signal.aborted) location.assign(link(batchPath(id)));
  }

  const buttons = [
    button("Try ten rows", attempt(tryRows)),
    button("Start the batch", attempt(start), { class: "primary" }),
  ];
  showTrial();
  return [
    h(
      ".sides",
      card("2. Say what to ask", form),
      card("3. See what the model gets", check.element),
    ),
    card("4. Try it, then start", h(".actions", buttons), problem, outdated, trial),
  ];
}

/** A reply can be lost. Until one comes, the address keeps the request's id under `name`. */
async function createOnce(name, body) {
  const id = here().query.get(name) ?? newId();
  remember({ [name]: id });
  const forget = () => here().query.get(name) === id && remember({ [name]: null });
  try {
    const batch = await postOnce("/batches", body, id);
    forget();
    return batch;
  } catch (error) {
    if (error.status !== 409) throw error;
    forget();
    throw new FormError(
      "Your earlier press did start a batch, from before your last change. It is under Batches. " +
        "Press again to start another.",
    );
  }
}
