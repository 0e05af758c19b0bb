// The list of batches.

import { actionsOn, countsOf, hasEnded, nameOf, progressBar, progressOf } from "./actions.js";
import { batchPath, here, link, linkHere, remember } from "./address.js";
import { get } from "./api.js";
import { debounced, h } from "./dom.js";
import { counted, duration, moment, percent, short, whole } from "./format.js";
import { live, POLL_SECONDS } from "./live.js";
import { empty, heading, menu, select, stateTag, table } from "./parts.js";
import { STATES } from "./words.js";

const PAGE = 25;
const FILTERS = ["search", "state", "model", "owner"];
const COLUMNS = [
  ["Batch", "lead"],
  ["State"],
  ["Progress", "progress"],
  ["Time left", "number"],
  ["Tokens", "number"],
  ["Model", "name"],
  ["Owner", "name"],
  ["Actions", "more"],
];

export function batchesView({ me, signal }) {
  const list = live({
    signal,
    load(its) {
      const given = (name) => [name, here().query.get(name)?.trim()];
      const asked = Object.fromEntries([...FILTERS, "after"].map(given));
      return get("/batches", { ...asked, owner: asked.owner || "*", limit: PAGE }, its);
    },
    draw: (page) => [page.data.length ? listed(page.data, list.refresh) : none(), pager(page)],
    every: (page) => (page.data.every(hasEnded) ? 2 : 1) * POLL_SECONDS,
  });
  const start = h("a.button.primary", { href: link("/new") }, "New batch");
  return { nodes: [heading("Batches", start), filters(me, signal, list.restart), list.element] };
}

function filters(me, signal, onChange) {
  const { query } = here();
  const typed = (name, label) =>
    h("input", {
      type: "search",
      name,
      value: query.get(name),
      placeholder: label,
      "aria-label": label,
    });
  const chosen = (name, label, options) =>
    select({ name, "aria-label": label }, [["", `Any ${name}`], ...options], query.get(name));

  function apply() {
    remember({ ...Object.fromEntries(new FormData(form)), after: null });
    onChange();
  }

  const model = query.get("model");
  const models = chosen("model", "Model", model ? [[model, model]] : []);
  get("/models", {}, signal).then(
    ({ data }) =>
      models.append(...data.filter((m) => m.id !== model).map((m) => new Option(m.id, m.id))),
    () => {}, // the list below says that the service fails
  );
  const form = h(
    "form.filters",
    { role: "search", oninput: debounced(apply, signal), onsubmit: (e) => e.preventDefault() },
    typed("search", "Search by name, id or metadata"),
    chosen("state", "State", [...STATES]),
    models,
    me.admin && typed("owner", "Owner"),
  );
  return form;
}

function listed(batches, onChange) {
  const row = (batch) => {
    const { state, waiting, seconds_left: left, models, owner, priority } = batch.batchmill;
    const { total, done, failed } = progressOf(batch);
    const { usage } = batch;
    const { program, steps } = batch.batchmill;
    // A program's row can fail with no failed call.
    const failures = link(batchPath(batch.id), { where: !program && "state:failed" });
    const calls = counted(countsOf(batch).done - steps, "call");
    const split =
      usage && `${whole(usage.input_tokens)} read, ${whole(usage.output_tokens)} written`;
    return [
      batch.id,
      [
        h("a", { href: link(batchPath(batch.id)) }, nameOf(batch)),
        h("small", moment(batch.created_at)),
      ],
      [stateTag(state), priority !== 0 && h("small", `Priority ${priority}`)],
      total > 0 && [
        progressBar(batch),
        h("small", `${percent(done / total)} of ${counted(total, "row")}`),
        failed > 0 && h("small.bad", h("a", { href: failures }, `${whole(failed)} failed`)),
        program && h("small", calls, steps > 0 && `, ${counted(steps, "step")}`),
      ],
      left
        ? duration(left)
        : waiting && state !== "paused" && h("span", { title: waiting }, "Waiting"),
      usage && h("span", { title: split }, short(usage.total_tokens)),
      models.join(", "),
      owner,
      menu("⋯", actionsOn(batch, onChange), `Actions for ${nameOf(batch)}`),
    ];
  };
  return table("Batches", COLUMNS, batches.map(row));
}

function none() {
  if ([...FILTERS, "after"].some((name) => here().query.has(name))) {
    return empty("No batch matches", h("a", { href: link("/batches") }, "Clear the filters"));
  }
  const start = h("a", { href: link("/new") }, "Start one from a file");
  return empty("No batches yet", [
    start,
    ", or submit one with ",
    h("code", "batchmill submit"),
    ".",
  ]);
}

function pager({ has_more: hasMore, last_id: after }) {
  return h(
    "nav.pager",
    { "aria-label": "Pages" },
    here().query.has("after") && h("a.button", { href: linkHere({ after: null }) }, "Newest"),
    hasMore && h("a.button", { href: linkHere({ after }) }, "Older"),
  );
}
