// From a file to a batch: upload, write the prompt, check it, try ten rows, and start.

import { batchPath, here, link, remember } from "./address.js";
import { get, post } from "./api.js";
import { batchForm, rowsBody } from "./batch-form.js";
import { debounced, h, latest, patch } from "./dom.js";
import { filePicker } from "./file-picker.js";
import { counted, size } from "./format.js";
import { live } from "./live.js";
import { button, card, field, heading, loading, notice, problemWith } from "./parts.js";
import { checkedRows, recordsTable } from "./preview.js";
import { FormError } from "./settings.js";
import { removeTrial, trialFields, trialResults } from "./trial.js";

const WINDOW = "365d"; // the longest; a batch from the command line has no deadline either

export function newBatchView({ signal }) {
  const [about, rest] = [h(".stack"), h(".stack")];
  const nextFile = latest(signal);

  /** For the file that the address names. */
  function open() {
    const its = nextFile();
    const { query } = here();
    const path = `/files/${encodeURIComponent(query.get("file"))}`;
    const encoding = query.get("encoding");
    rest.replaceChildren();
    if (!query.has("file")) return;
    const sample = live({
      signal: its,
      waiting: "Reading the file…",
      load: (s) =>
        Promise.all([
          get(path, {}, s),
          get(`${path}/records`, { encoding }, s),
          get("/models", {}, s),
        ]),
      draw([file, records, models]) {
        if (!records.data.length) return notice("bad", `${file.filename} has no records`);
        rest.replaceChildren(
          ...editor({ file, encoding, records, models: models.data, signal: its }),
        );
        const summary = ` · ${size(file.bytes)} · ${counted(records.columns.length, "column")}`;
        return [h("p", h("strong", file.filename), summary), recordsTable(records)];
      },
    });
    about.replaceChildren(sample.element, encodingField(encoding, open));
  }

  const picker = filePicker(signal, (file) => {
    const { query } = here();
    if (query.has("trial")) removeTrial(query.get("trial"));
    const prompts = { prompt: query.get("prompt"), system: query.get("system") };
    history.replaceState(history.state, "", link("/new", { file: file.id, ...prompts }));
    open();
  });
  open();
  return {
    nodes: [heading("New batch"), h(".stack", card("1. Choose a file", picker, about), rest)],
  };
}

function encodingField(encoding, onChange) {
  function onchange(event) {
    remember({ encoding: event.target.value.trim() });
    onChange();
  }
  const input = h("input", { value: encoding, placeholder: "utf-8", onchange });
  const hint = "Excel on Windows often saves a CSV file as cp1252.";
  return h(
    "details",
    { open: Boolean(encoding) },
    h("summary", "Not UTF-8?"),
    field("Encoding", input, hint),
  );
}

function editor({ file, encoding, records, models, signal }) {
  const form = batchForm({ file, records, models, values: here().query });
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
      if (found instanceof Error) return notice("bad", "The rows cannot be made", found.message);
      return found
        ? checkedRows(found, place, () => check.redraw())
        : h("p.quiet", "Write a prompt, and its first rows appear here.");
    },
  });

  function keep() {
    const values = new FormData(form); // it leaves out a box that is not ticked
    remember({ ...Object.fromEntries(values), confidence: values.get("confidence") });
  }

  function onEdit() {
    keep();
    check.restart();
    results?.redraw(); // its rows link back to this form
    patch(outdated, results && h("p.quiet", "These answers are from before your last change."));
  }

  form.addEventListener("input", debounced(onEdit, signal, 400));

  async function create(more) {
    const asked = body();
    if (!asked) throw new FormError("Write a prompt first.");
    if (!form.reportValidity()) throw new FormError("A setting is out of range.");
    keep();
    const { data } = await post("/batches/check", asked);
    const runnable = data.find((row) => !row.error);
    if (!runnable) throw new FormError("None of the first rows can run.");
    const given = { endpoint: runnable.url, completion_window: WINDOW };
    const batch = await post("/batches", { ...asked, ...given, ...more });
    if (!signal.aborted) dropTrial();
    return batch;
  }

  function dropTrial() {
    const id = here().query.get("trial");
    nextTrial();
    remember({ trial: null });
    if (id) removeTrial(id);
  }

  function showTrial() {
    const id = here().query.get("trial");
    results = id && trialResults(id, nextTrial());
    if (results) trial.replaceChildren(results.element);
    patch(outdated);
  }

  const attempt = (action) => async (event) => {
    for (const each of buttons) each.disabled = true;
    patch(problem, loading("Checking the rows…"));
    await action().then(
      () => patch(problem),
      (error) => patch(problem, problemWith(error)),
    );
    for (const each of buttons) each.disabled = false;
    if (document.activeElement === document.body) event.target.focus({ preventScroll: true });
  };

  async function tryRows() {
    const { id } = await create(trialFields(file.filename));
    if (signal.aborted) return removeTrial(id);
    remember({ trial: id });
    showTrial();
  }

  async function start() {
    const name = new FormData(form).get("name");
    const { id } = await create(name ? { metadata: { name } } : {});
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
