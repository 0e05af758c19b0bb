// Taking a file that is dropped or chosen, and uploading it.

import { here, link } from "./address.js";
import { remove, upload } from "./api.js";
import { h, latest, patch } from "./dom.js";
import { percent } from "./format.js";
import { notice } from "./parts.js";
import { bar } from "./plots.js";

const KEEP_SECONDS = 86_400; // a batch does not need its file once that has been read
const OWN_UPLOAD = `batchmill upload ${location.pathname}`;

/** A file can be dropped anywhere on the page. `onFile` takes its id, and before that null. */
export function filePicker(signal, onFile) {
  const status = h(".stack");
  const nextUpload = latest(signal);

  async function take(files) {
    if (files.length > 1) return patch(status, notice("bad", "A batch is made from one file"));
    const [file] = files;
    if (!file) return;
    const its = nextUpload();
    const show = (share) =>
      patch(
        status,
        h("small", `Uploading ${file.name}: ${percent(share)}`),
        bar([["good", share]], 1),
      );
    show(0);
    const replaced = here().query.get("file");
    onFile(null);
    try {
      await makeRoom(replaced);
      const { id } = await upload(file, KEEP_SECONDS, show, its);
      sessionStorage.setItem(OWN_UPLOAD, id);
      onFile(id);
      patch(status);
    } catch (error) {
      const stored = error.status === 429 && h("a", { href: link("/usage") }, "See what you store");
      const refusal = notice("bad", `${file.name} was not uploaded`, error.message, stored);
      if (!its.aborted) patch(status, refusal);
    }
    input.value = "";
  }

  function onDrag(event) {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    zone.classList.toggle("over", event.type === "dragover");
    if (event.type === "drop") take(event.dataTransfer.files);
  }

  for (const type of ["dragover", "dragleave", "drop"]) addEventListener(type, onDrag, { signal });
  const input = h("input.unseen", { type: "file", onchange: () => take(input.files) });
  const zone = h(
    "label.drop",
    input,
    h("strong", "Drop a file here, or choose one"),
    h("small", "CSV, TSV, Excel, Parquet or JSONL"),
  );
  return h(".stack", zone, status);
}

/** Anyone can write the address, so only what this tab uploaded is deleted. */
async function makeRoom(replaced) {
  if (!replaced || replaced !== sessionStorage.getItem(OWN_UPLOAD)) return;
  await remove(`/files/${replaced}`).catch(() => {}); // it expires by itself
}
