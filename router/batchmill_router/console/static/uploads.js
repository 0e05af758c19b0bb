// The reader's uploaded files, which count towards what an owner may store.

import { link } from "./address.js";
import { get, remove } from "./api.js";
import { ask } from "./dialogs.js";
import { h } from "./dom.js";
import { moment, size } from "./format.js";
import { button, table } from "./parts.js";

const SHOWN = 100;
const COLUMNS = [
  ["File", "lead"],
  ["Size", "number"],
  ["Uploaded"],
  ["Kept until"],
  ["", "number"],
];

export const oldestUploads = (signal) =>
  get("/files", { purpose: "batch", order: "asc", limit: SHOWN }, signal);

export function uploadsTable({ data, has_more: hasMore }, onDeleted) {
  const erase = ({ id, filename }) =>
    ask({
      title: "Delete this upload?",
      body: [h("p.subject", filename), h("p", "Batches that were made from it stay.")],
      verb: "Delete the upload",
      isLoss: true,
      async act() {
        await remove(`/files/${id}`);
        await onDeleted();
      },
    });

  const cells = (file) => [
    file.id,
    h("a", { href: link("/new", { file: file.id }) }, file.filename || file.id),
    size(file.bytes),
    moment(file.created_at),
    file.expires_at && moment(file.expires_at),
    button("Delete…", () => erase(file), { "aria-label": `Delete ${file.filename}` }),
  ];

  if (!data.length) return null;
  return [
    h("h2", "Your uploads"),
    table("Your uploads", COLUMNS, data.map(cells)),
    hasMore && h("small", `These are the oldest ${SHOWN}.`),
  ];
}
