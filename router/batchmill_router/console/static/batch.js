// One batch: how far it is, what its answers add up to, and its rows.

import {
  actionsOn,
  countsOf,
  downloadMenu,
  hasEnded,
  nameOf,
  progressBar,
  validationErrors,
} from "./actions.js";
import { batchPath, link } from "./address.js";
import { get } from "./api.js";
import { countCards, lengthsCard, linkTo } from "./counts.js";
import { h } from "./dom.js";
import { clock, counted, duration, moment, percent, short, whole } from "./format.js";
import { IDLE_POLL_SECONDS, live, POLL_SECONDS } from "./live.js";
import { card, facts, heading, notice, stat, stateTag } from "./parts.js";
import { steps } from "./plots.js";
import { rowsSection } from "./rows.js";

export function batchView({ me, ids: [id], signal }) {
  document.title = "Batch · Batchmill";
  const onChange = (isGone) => (isGone ? location.assign(link("/batches")) : overview.refresh());
  const rows = rowsSection({ id, me, signal, onRerun: onChange });
  const overview = live({
    signal,
    async load(its) {
      try {
        const summary = await get(`${batchPath(id)}/summary`, {}, its);
        rows.follow(summary);
        return summary;
      } catch (error) {
        if (error.status === 404) rows.follow(null);
        throw error;
      }
    },
    draw: (summary) => drawn(summary, me, onChange),
    every: ({ batch }) => !me.viewing && (hasEnded(batch) ? IDLE_POLL_SECONDS : POLL_SECONDS),
  });
  return {
    nodes: [
      !me.viewing && h("a.back", { href: link("/batches") }, "Batches"),
      overview.element,
      rows.element,
    ],
    onQuery() {
      overview.redraw();
      rows.onQuery();
    },
  };
}

function drawn(summary, me, onChange) {
  const { batch } = summary;
  const { state, has_rows: hasRows } = batch.batchmill;
  const actions = !me.viewing && [
    hasRows && hasEnded(batch) && downloadMenu(batch),
    actionsOn(batch, onChange),
  ];
  return [
    heading(nameOf(batch), actions),
    !me.viewing && h(".byline", stateTag(state), about(batch)),
    notices(summary),
    batch.usage && figures(batch),
    hasRows && h(".plots", !me.viewing && throughputCard(summary), lengthsCard(summary.facets)),
    hasRows && countCards(summary),
  ];
}

function about(batch) {
  const { models, owner, priority, key } = batch.batchmill;
  return facts([
    ["Model", models.join(", ")],
    ["Owner", owner],
    ["Priority", priority],
    ["Created", moment(batch.created_at)],
    ["Deadline", !hasEnded(batch) && batch.expires_at && moment(batch.expires_at)],
    ["Id", batch.id],
    ["Key", key],
    ...Object.entries(batch.metadata ?? {}).filter(([name]) => name !== "name"),
  ]);
}

function notices({ batch, complete }) {
  const { state, waiting, has_rows: hasRows } = batch.batchmill;
  const isGone = !hasRows && batch.usage;
  return [
    waiting && notice("warn", "Why it waits", waiting),
    state === "validating" && !waiting && notice("info", "The file is being read"),
    validationErrors(batch),
    isGone && notice("info", "Its rows and answers are no longer kept"),
    !complete && notice("info", "Some counts are missing", "Filtering still finds every row."),
  ];
}

function figures(batch) {
  const { total, done, failed } = countsOf(batch);
  const { seconds_left: left, rows_per_second: rate } = batch.batchmill;
  const { input_tokens: read, output_tokens: written } = batch.usage;
  const cached = batch.usage.input_tokens_details.cached_tokens;
  const reasoning = batch.usage.output_tokens_details.reasoning_tokens;
  const end = batch[`${batch.status}_at`];
  const pace = rate > 0 && `${short(rate)} rows a second`;
  const retry = batch.batchmill.last_retry;
  const took = retry
    ? stat("Last rerun", counted(retry.rows, "row"), pace)
    : stat("Took", duration(end - batch.created_at), pace && `${pace} once begun`);
  const failures = failed > 0 ? h("a", linkTo("state:failed"), whole(failed)) : "0";
  return h(
    "section.card.figures",
    h(
      "dl.stats",
      stat("Rows done", whole(done), `${percent(done / total)} of ${whole(total)}`),
      stat("Failed", failures, failed > 0 && `${percent(failed / done)} of those done`),
      hasEnded(batch)
        ? end && took
        : stat("Time left", left ? duration(left) : "Unknown", left > 0 && pace),
      stat("Tokens read", short(read), cached > 0 && `${percent(cached / read)} cached`),
      stat(
        "Tokens written",
        short(written),
        reasoning > 0 && `${percent(reasoning / written)} reasoning`,
      ),
    ),
    progressBar(batch),
  );
}

function throughputCard({ throughput }) {
  if (!throughput.length) return card("Throughput", h("p.quiet", "Nothing has been measured."));
  const unit = throughput.some((pace) => pace.tokens_per_second) ? "token" : "row";
  const step = (pace) => ({
    ...pace,
    amount: pace[`${unit}s_per_second`],
    title: `${clock(pace.start)}: ${counted(pace.tokens_per_second, "token")} and ${short(pace.rows_per_second)} rows a second`,
  });
  const format = (amount) => `${short(amount)} ${unit}s a second`;
  const isLong = throughput.at(-1).end - throughput[0].start > 12 * 3600;
  const label = `Throughput over time, lately ${format(step(throughput.at(-1)).amount)}`;
  return card(
    "Throughput",
    steps(throughput.map(step), { label, format, formatTime: isLong ? moment : clock }),
  );
}
