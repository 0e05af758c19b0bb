// From a file to a batch: upload, write the prompt, check it, try ten rows, and start.

import { here, remember } from "./address.js";
import { get } from "./api.js";
import { editor } from "./batch-editor.js";
import { h, latest } from "./dom.js";
import { filePicker } from "./file-picker.js";
import { counted, size } from "./format.js";
import { live } from "./live.js";
import { card, field, heading, notice } from "./parts.js";
import { recordsTable } from "./preview.js";
import { forgetTrial } from "./trial.js";

export function newBatchView({ signal }) {
  const [about, rest] = [h(".stack"), h(".stack")];
  const nextFile = latest(signal);

  /** For the file that the address names. */
  function open() {
    const its = nextFile();
    const { query } = here();
    const path = `/files/${encodeURIComponent(query.get("file"))}`;
    const encoding = query.get("encoding");
    for (const part of [about, rest]) part.replaceChildren();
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

  // All that was filled in stays in the address, for the next file.
  const picker = filePicker(signal, (file) => {
    rest.querySelector("form")?.dispatchEvent(new Event("change"));
    forgetTrial();
    remember({ file, encoding: null });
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
