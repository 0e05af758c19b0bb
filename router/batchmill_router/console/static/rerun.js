// Running the filtered rows again, with other settings.

import { hasEnded, nameOf } from "./actions.js";
import { batchPath } from "./address.js";
import { get, newId, post } from "./api.js";
import { ask, toast } from "./dialogs.js";
import { h, patch } from "./dom.js";
import { conditionsOf, countRows } from "./filter.js";
import { counted } from "./format.js";
import { button, notice } from "./parts.js";
import { overridesIn, settingsFields } from "./settings.js";
import { flagWords, splitFacet } from "./words.js";

export function rerunButton(batch, filter, onRerun) {
  const label = conditionsOf(filter).length ? "Rerun these rows…" : "Rerun all rows…";
  const isReady = hasEnded(batch) || batch.batchmill.state === "paused";

  async function open() {
    const address = location.hash;
    const { data } = await get("/models");
    if (location.hash === address && !document.querySelector("dialog")) {
      askToRerun(batch, filter, data, onRerun);
    }
  }

  return [
    !isReady && h("small", "To rerun rows, pause the batch or wait for its end."),
    button(label, open, { disabled: !isReady, "data-key": "rerun" }),
  ];
}

function askToRerun(batch, filter, models, onRerun) {
  const [conditions, id, notes] = [conditionsOf(filter), newId(), h(".stack")];
  const flags = filter.where.map(splitFacet).filter(({ kind }) => kind === "flag");
  const dialog = ask({
    title: "Rerun the rows that match?",
    body: [
      h("p.subject", nameOf(batch), ": ", conditions.join(" · ") || "every row"),
      notes,
      h(
        ".stack.if-any",
        h(
          "p",
          "New answers replace the present ones. ",
          flags.map(({ name }) => `${flagWords(name)[2]} `),
        ),
        settingsFields(models, new Map(), { unset: "As before", placeholder: "As before" }),
      ),
    ],
    verb: "Rerun",
    async act(form) {
      const changes = { overrides: overridesIn(form), model: form.get("model") || null };
      const after = await post(`${batchPath(batch.id)}/retry`, { ...filter, ...changes, id });
      const { retrying, last_retry: retry } = after.batchmill;
      toast(
        retrying ? "The rerun is choosing its rows." : `Rerunning ${counted(retry.rows, "row")}.`,
      );
      await onRerun();
    },
  });

  const counting = new AbortController();
  dialog.addEventListener("close", () => counting.abort());
  whatWouldRun(batch, filter, counting.signal).then((found) => {
    const rows = found.to_rerun;
    const title = rows ? `Rerun ${counted(rows, "row")}?` : "No row can run again";
    for (const part of dialog.querySelectorAll(".if-any, .primary")) part.hidden = !rows;
    if (!rows) dialog.querySelector(".actions button").focus();
    patch(dialog.querySelector("h2"), title);
    dialog.ariaLabel = title;
    patch(notes, surprisesIn(found));
  });
}

async function whatWouldRun(batch, filter, signal) {
  if (conditionsOf(filter).length) return countRows(batch.id, filter, signal);
  // Only a failed row can have been refused, so the others need not be read.
  const { refused } = await countRows(batch.id, { where: "state:failed" }, signal);
  const rows = batch.request_counts.total;
  return { rows, refused, to_rerun: rows - refused };
}

function surprisesIn({ rows, refused, to_rerun: toRerun }) {
  const others = toRerun - (rows - refused);
  const left = `That leaves out ${counted(refused, "row")} refused when the file was read`;
  const added = `That includes ${counted(others, "unfinished row")} that the filter does not match`;
  return [
    !rows && h("p", "No row matches."),
    refused > 0 && notice("info", left, "Mend the file, and start a new batch."),
    others > 0 && notice("warn", added, "Every unfinished row runs, with these settings."),
  ];
}
