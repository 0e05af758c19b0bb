// What can be read off a batch's object, and what can be done to the batch.

import { batchPath } from "./address.js";
import { post, remove } from "./api.js";
import { ask, toast } from "./dialogs.js";
import { h } from "./dom.js";
import { counted, whole } from "./format.js";
import { button, field, notice } from "./parts.js";
import { bar } from "./plots.js";

export const nameOf = (batch) =>
  batch.metadata?.name || batch.batchmill.name || batch.batchmill.key || batch.id;

export const hasEnded = (batch) =>
  ["completed", "cancelled", "expired", "failed"].includes(batch.batchmill.state);

/** OpenAI's counts take the rows that a cancel left for failed. */
export function countsOf(batch) {
  const { total, completed } = batch.request_counts;
  const done = total - (batch.batchmill.unfinished ?? 0);
  return { total, done, succeeded: completed, failed: done - completed };
}

/** What those counts are of. A program's batch holds its rows' calls, with any steps among them. */
export const unitOf = (batch) => (batch.batchmill.program ? "call" : "row");

export const countedAs = (batch) =>
  batch.batchmill.steps ? "calls and steps" : `${unitOf(batch)}s`;

/** The counts of the input's rows. */
export function progressOf(batch) {
  if (!batch.batchmill.program) return countsOf(batch);
  const { rows, succeeded, failed } = batch.batchmill.program;
  return { total: rows, done: succeeded + failed, succeeded, failed };
}

export function progressBar(batch) {
  const { total, done, succeeded, failed } = progressOf(batch);
  const label = `${whole(done)} of ${counted(total, "row")} done, ${whole(failed)} failed`;
  return bar(
    [
      ["good", succeeded],
      ["bad", failed],
    ],
    total,
    label,
  );
}

/** The service's words are for a terminal. */
export const whyWaiting = (batch) =>
  batch.batchmill.waiting?.replace("`batchmill resume`", "the Resume button");

export function validationErrors({ errors }) {
  const cause = ({ line, message }) => (line ? `Line ${line}: ${message}` : message);
  return errors && notice("bad", "The file did not become a batch", ...errors.data.map(cause));
}

/** The buttons that suit its state. `onChange` is told whether the batch is gone. */
export function actionsOn(batch, onChange) {
  const { state, priority } = batch.batchmill;
  const [path, name] = [batchPath(batch.id), nameOf(batch)];
  const isQueued = ["queued", "running", "paused"].includes(state);

  async function apply(action, body) {
    await post(`${path}/${action}`, body);
    await onChange(false);
  }

  const prioritize = () =>
    ask({
      title: "Change the priority",
      body: field(
        "Priority",
        h("input", { type: "number", name: "priority", value: priority, required: true }),
        "Higher goes first among an owner's batches. Passing other owners takes an admin's grant.",
      ),
      verb: "Change",
      act: (form) => apply("priority", { priority: Number(form.get("priority")) }),
    });

  const cancel = () =>
    ask({
      title: "Cancel this batch?",
      body: [h("p.subject", name), h("p", "Finished rows are kept. Work on the others is lost.")],
      verb: "Cancel the batch",
      isLoss: true,
      act: () => apply("cancel"),
    });

  const erase = () =>
    ask({
      title: "Delete this batch?",
      body: [h("p.subject", name), h("p", "Its rows and answers go for good.")],
      verb: "Delete the batch",
      isLoss: true,
      async act() {
        await remove(path);
        toast(`Deleted ${name}`);
        await onChange(true);
      },
    });

  const [verb, action] = state === "paused" ? ["Resume", "resume"] : ["Pause", "pause"];
  return [
    isQueued && button(verb, () => apply(action), { "data-key": "pause" }),
    isQueued && button("Priority…", prioritize),
    !hasEnded(batch) && button("Cancel…", cancel),
    button("Delete…", erase),
  ];
}
