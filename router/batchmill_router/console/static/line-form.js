// Going to a program's row by its place in the input.

import { batchPath, link } from "./address.js";
import { h } from "./dom.js";

/** It asks for a file only if it has one to suggest. */
export function lineForm(batch, suggested) {
  function onsubmit(event) {
    event.preventDefault();
    const { line, file } = Object.fromEntries(new FormData(event.target));
    location.assign(link(`${batchPath(batch)}/lines/${Number(line)}`, { file: file?.trim() }));
  }
  const input = (name, label, more) =>
    h("input", { name, "data-key": name, placeholder: label, "aria-label": label, ...more });
  return h(
    "form.to-line",
    { onsubmit, oninput: (event) => event.stopPropagation() }, // it is none of the filters around it
    suggested ? input("file", "File", { value: suggested }) : null,
    input("line", "Line", { type: "number", min: 0, max: 1e12, required: true }),
    h("button", "Go to the row"),
  );
}
