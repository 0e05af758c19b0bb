// The small pieces that every view is made of.

import { h, holdFocus } from "./dom.js";
import { STATES } from "./words.js";

const TONES = {
  completed: "good",
  running: "info",
  paused: "warn",
  expired: "warn",
  failed: "bad",
};

export function heading(title, ...actions) {
  document.title = `${title} · Batchmill`;
  return h(".heading", h("h1", { tabindex: -1 }, title), h(".actions", actions));
}

export const loading = (text = "Loading…") => h("p.loading", { role: "status" }, text);

export const empty = (title, advice) => h(".empty", h("h2", title), advice && h("p", advice));

/** `tone` is "info", "warn" or "bad". */
export function notice(tone, title, ...body) {
  const role = tone === "bad" ? "alert" : "status";
  return h(
    `.notice.${tone}`,
    { role },
    h("strong", title),
    body.map((b) => b && h("div", b)),
  );
}

export const problemWith = (error) => notice("bad", "That did not work", error.message);

export const card = (title, ...body) =>
  h("section.card", { "data-key": title }, h("h2", title), body);

export const tag = (tone, text, title) => h(`span.tag.${tone}`, { title }, text);

export const stateTag = (state) => tag(TONES[state] ?? "idle", STATES.get(state));

export const button = (text, onclick, more = {}) =>
  h("button", { type: "button", "data-key": text, onclick, ...more }, text);

export const stat = (name, value, note) =>
  h(".stat", { "data-key": name }, h("dt", name), h("dd", value), note && h("dd.note", note));

/** Pairs of a name and a value. Those with no value are left out. */
export function facts(pairs) {
  const shown = pairs.filter(([, value]) => value || value === 0);
  return h(
    "dl.facts",
    shown.map(([name, value]) => h("div", h("dt", name), h("dd", value))),
  );
}

/** Text as it was written, with its lines. */
export const prose = (text) => h(".prose", { dir: "auto" }, text);

export const code = (text) => h("pre.code", { tabindex: 0 }, text);

export function menu(label, items, name = label) {
  function close({ currentTarget }) {
    const restoreFocus = holdFocus();
    currentTarget.parentElement.open = false;
    restoreFocus();
  }
  const list = h(".choices", { onclick: close }, items);
  return h(
    "details.menu",
    { "data-key": label },
    h("summary", { "aria-label": name }, label),
    list,
  );
}

/** A column is its title, and "number" or a class of its own. A row starts with its key. */
export function table(caption, columns, rows, style = "list") {
  const head = ([title, kind]) => h("th", { scope: "col", class: kind }, title);
  const cell = (content, at) =>
    h("td", { class: columns[at][1], "data-title": columns[at][0] }, content);
  const row = ([key, ...cells]) => h("tr", { "data-key": key }, cells.map(cell));
  const parts = [h("thead", h("tr", columns.map(head))), h("tbody", rows.map(row))];
  return h("table", { class: style, "aria-label": caption }, parts);
}

let fields = 0;

export function field(label, control, hint) {
  control.id = `field-${++fields}`;
  if (hint) control.setAttribute("aria-describedby", `${control.id}-hint`);
  const explained = hint && h("small", { id: `${control.id}-hint` }, hint);
  return h(".field", h("label", { for: control.id }, label), control, explained);
}

export const checkbox = (label, name, checked) =>
  h("label.check", h("input", { type: "checkbox", name, checked }), label);

/** Options are pairs of a value and its text. */
export function select(attributes, options, chosen) {
  const option = ([value, text]) => h("option", { value, selected: value === chosen }, text);
  return h("select", attributes, options.map(option));
}

export const textarea = (name, text, more = {}) =>
  Object.assign(h("textarea", { name, rows: 3, dir: "auto", ...more }), { value: text ?? "" });
