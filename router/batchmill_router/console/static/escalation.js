// Giving a batch's doubtful rows to a larger model, and what that has certified.

import { nameOf } from "./actions.js";
import { batchPath, link } from "./address.js";
import { get, post } from "./api.js";
import { ask } from "./dialogs.js";
import { h } from "./dom.js";
import { asPercent } from "./filter.js";
import { counted, percent, whole } from "./format.js";
import { button, card, field, notice, select, stat } from "./parts.js";

const NOT_TRUTH = "Agreement with a model is not truth. Score compares with your own labels.";

const escalate = (batch, body) => post(`${batchPath(batch.id)}/escalate`, body);

export function escalateButton({ batch, facets }, onChange) {
  const { state, models, program, escalation } = batch.batchmill;
  const isMeasured = Object.keys(facets).some((facet) => facet.startsWith("confidence:"));

  async function open() {
    const ids = (await get("/models")).data.map(({ id }) => id);
    const larger = escalation ? [escalation.model] : ids.filter((id) => `${models}` !== id);
    const options = larger.map((id) => [id, id]);
    const share = { min: 1, max: 99.99, step: "any", value: asPercent(escalation?.agree ?? 0.95) };
    ask({
      title: "Escalate the doubtful rows?",
      body: [
        h("p.subject", nameOf(batch)),
        h("p", "A larger model answers a sample, and then the rows that are too doubtful to keep."),
        field("Larger model", select({ name: "model", required: true }, options)),
        field(
          "Agreement, in percent",
          h("input", { type: "number", name: "agree", required: true, ...share }),
          `So many of all labels are then that model's, with a probability of 95%. ${NOT_TRUTH}`,
        ),
      ],
      verb: "Escalate",
      async act(form) {
        const agree = Number((form.get("agree") / 100).toPrecision(12));
        await escalate(batch, { model: form.get("model"), agree });
        await onChange(false);
      },
    });
  }

  const isFit = state === "completed" && isMeasured && !program && !escalation?.void;
  return isFit && button("Escalate…", open);
}

export function escalationCard(batch, onChange) {
  const { escalation: its, state } = batch.batchmill;
  if (!its) return null;
  const href = link(batchPath(batch.id), { where: "state:escalated" });
  const escalated = h("a", { href }, whole(its.escalated));
  const title = `Escalation to ${its.model}`;

  async function goOn() {
    if (state === "completed") await escalate(batch, { model: its.model, agree: its.agree });
    else await post(`${batchPath(batch.id)}/retry`);
    await onChange(false);
  }

  if (its.void) {
    const why = "A rerun has changed answers since, so no bound holds. Rows escalated: ";
    return card(title, h("p", why, escalated));
  }
  if (!its.done) {
    const isStill = ["completed", "cancelled", "expired"].includes(state);
    const note = h("p", "The labels are not certified yet. Rows escalated so far: ", escalated);
    return card(title, note, isStill && h(".actions", button("Go on", goOn)));
  }
  const cut = `those up to ${(100 * its.threshold).toPrecision(5)}% sure`;
  const others = its.threshold === null ? "no other labelled row" : cut;
  const gpu = `all took about ${whole(100 - 100 * its.gpu_saved)}% of its GPU time`;
  const bound = `At least ${Math.floor(its.agreement * 1000 + 1e-6) / 10}%`;
  const failed = `${counted(its.failed, "row")} got no label there, and kept what they had`;
  return card(
    title,
    h(
      "dl.stats",
      stat("Agreement", bound, "with a probability of 95%"),
      stat("Rows escalated", escalated, `a sample of ${whole(its.sampled)}, and ${others}`),
      stat("Rows spared", percent(its.saved), its.gpu_saved !== null && gpu),
    ),
    its.failed > 0 && notice("warn", failed),
    !its.pays && notice("warn", "This cascade does not pay", `Run ${its.model} alone next time.`),
    h("small", NOT_TRUTH),
  );
}
