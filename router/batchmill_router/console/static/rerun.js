// Running the filtered rows again, with other settings.

import { hasEnded, nameOf } from "./actions.js";
import { batchPath } from "./address.js";
import { get, post } from "./api.js";
import { ask, toast } from "./dialogs.js";
import { h } from "./dom.js";
import { counted } from "./format.js";
import { button, notice } from "./parts.js";
import { overridesIn, settingsFields } from "./settings.js";
import { facetName, flagWords, splitFacet } from "./words.js";

const NOTHING_TO_RUN =
  "No row runs again. One that was refused when its file was read needs a new batch.";

export function rerunButton(summary, filter, onRerun) {
  const { batch } = summary;
  const label = filter.where.length || filter.text ? "Rerun these rows…" : "Rerun all rows…";
  const isReady = hasEnded(batch) || batch.batchmill.state === "paused";

  async function open() {
    const address = location.hash;
    const { data } = await get("/models");
    if (location.hash === address && !document.querySelector("dialog")) {
      askToRerun(summary, filter, data, onRerun);
    }
  }

  return [
    !isReady && h("small", "To rerun rows, pause the batch or wait for its end."),
    button(label, open, { disabled: !isReady, "data-key": "rerun" }),
  ];
}

function askToRerun({ batch, facets, complete }, { where, text }, models, onRerun) {
  const { unfinished } = batch.batchmill;
  const isCounted = complete && !text && where.length < 2;
  const rows = where.length ? (facets[where[0]] ?? 0) : batch.request_counts.total;
  const conditions = [...where.map(facetName), ...(text ? [`Containing “${text}”`] : [])];
  const flags = where.map(splitFacet).filter(({ kind }) => kind === "flag");
  const takesOthers =
    unfinished > 0 && conditions.length > 0 && !where.includes("state:unfinished");
  ask({
    title: isCounted ? `Rerun ${counted(rows, "row")}?` : "Rerun the rows that match?",
    body: [
      h("p.subject", nameOf(batch), ": ", conditions.join(" · ") || "every row"),
      h(
        "p",
        "New answers replace the present ones. ",
        flags.map(({ name }) => `${flagWords(name)[2]} `),
      ),
      takesOthers &&
        notice(
          "warn",
          `The batch's ${counted(unfinished, "unfinished row")} will run too, with these settings.`,
        ),
      settingsFields(models, new Map(), { unset: "As before", placeholder: "As before" }),
    ],
    verb: "Rerun",
    async act(form) {
      const changes = { overrides: overridesIn(form), model: form.get("model") || null };
      const after = await post(`${batchPath(batch.id)}/retry`, { where, text, ...changes });
      const reopened = after.batchmill.last_retry.rows;
      if (after.batchmill.retrying) toast("The rerun is choosing its rows.");
      else if (reopened) toast(`Rerunning ${counted(reopened, "row")}.`);
      else toast(NOTHING_TO_RUN, "bad");
      await onRerun();
    },
  });
}
