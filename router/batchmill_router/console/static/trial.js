// A trial: a batch of a file's first rows, which goes when the next one or the real one starts.

import { countsOf, hasEnded, validationErrors, whyWaiting } from "./actions.js";
import { batchPath, here, remember } from "./address.js";
import { get, remove } from "./api.js";
import { live } from "./live.js";
import { loading, notice } from "./parts.js";
import { findRows, rowsTable } from "./rows.js";

const ROWS = 10;
const KEEP_SECONDS = 3600;

/** What makes a batch a trial. */
export const trialFields = (filename) => ({
  limit: ROWS,
  output_expires_after: { anchor: "created_at", seconds: KEEP_SECONDS },
  metadata: { name: `Trial of ${filename}`, trial: "yes" },
});

/** The id comes from the address, which anyone can write, so the batch has to say what it is. */
export async function removeTrial(id) {
  try {
    if ((await get(batchPath(id))).metadata?.trial === "yes") await remove(batchPath(id));
  } catch {
    // Its answers expire by themselves.
  }
}

export function forgetTrial() {
  const id = here().query.get("trial");
  remember({ trial: null, tried: null });
  if (id) removeTrial(id);
}

/** It differs if the form would ask the model something else. */
export function digestOf(form) {
  const asked = JSON.stringify([...new FormData(form)].filter(([name]) => name !== "name"));
  const digest = [...asked].reduce(
    (sum, each) => (Math.imul(sum, 31) + each.codePointAt(0)) | 0,
    0,
  );
  return digest.toString(36);
}

export function trialResults(id, signal) {
  return live({
    signal,
    async load(its) {
      const batch = await get(batchPath(id), {}, its);
      const { rows } = batch.batchmill.has_rows ? await findRows(id, {}, null, ROWS, its) : {};
      return { batch, rows };
    },
    draw({ batch, rows }) {
      const { done, total } = countsOf(batch);
      const progress = whyWaiting(batch) ?? (total ? `${done} of ${total} done` : "reading");
      return [
        !hasEnded(batch) && loading(`Trying: ${progress}…`),
        validationErrors(batch),
        rows && rowsTable(id, rows),
        !rows && batch.usage && notice("info", "The trial's answers are no longer kept"),
      ];
    },
    every: ({ batch }) => !hasEnded(batch) && 1,
  });
}
