// What a batch's rows add up to, within the filter, beside its throughput.

import { countedAs, hasEnded, unitOf } from "./actions.js";
import { countCards, lengthsCard, scopeOfCounts } from "./counts.js";
import { h } from "./dom.js";
import { conditionsOf, countRows, filterHere } from "./filter.js";
import { clock, counted, moment, short } from "./format.js";
import { live, POLL_SECONDS } from "./live.js";
import { card } from "./parts.js";
import { steps } from "./plots.js";

/** The summary has the counts of all rows. Those within a filter take reading the rows. */
export function countsSection(id, me, signal) {
  let summary = null;
  let asked = null; // the filter that is counted
  const filterKey = () => JSON.stringify(filterHere());

  const counts = live({
    signal,
    waiting: "Counting…",
    async load(its, showPart) {
      const [filter, began] = [filterHere(), performance.now()];
      asked = filterKey();
      if (!(summary && conditionsOf(filter).length)) return null;
      const found = await countRows(id, filter, its, (sum) =>
        showPart({ ...sum, isPartial: true }),
      );
      return { ...found, seconds: (performance.now() - began) / 1000 };
    },
    draw(within) {
      if (!summary) return null;
      const { total } = summary.batch.request_counts;
      const unit = unitOf(summary.batch);
      const shown = within ?? { facets: summary.facets, rows: total };
      return [
        within && scopeOfCounts(within, total, unit),
        h(".plots", !me.viewing && throughputCard(summary), lengthsCard(shown.facets, unit)),
        countCards(shown, unit),
      ];
    },
    // An open page keeps the service counting for a tenth of the time at most.
    every: (within) =>
      within && summary && !hasEnded(summary.batch) && Math.max(POLL_SECONDS, 10 * within.seconds),
  });

  function follow(latest) {
    const stage = (its) => its && `${its.batch.batchmill.state} ${its.batch.output_file_id}`;
    const before = summary;
    summary = latest?.batch.batchmill.has_rows ? latest : null;
    if (stage(before) === stage(summary)) counts.redraw();
    else (before ? counts.refresh : counts.restart)();
  }

  function onQuery() {
    counts.redraw();
    if (asked !== filterKey()) counts.restart();
  }

  return { element: counts.element, follow, onQuery };
}

function throughputCard({ batch, throughput }) {
  if (!throughput.length) return card("Throughput", h("p.quiet", "Nothing has been measured."));
  const hasTokens = throughput.some((pace) => pace.tokens_per_second);
  const unit = hasTokens ? "token" : unitOf(batch);
  const step = (pace) => ({
    ...pace,
    amount: hasTokens ? pace.tokens_per_second : pace.rows_per_second,
    title: `${clock(pace.start)}: ${counted(pace.tokens_per_second, "token")} and ${short(pace.rows_per_second)} ${countedAs(batch)} a second`,
  });
  const format = (amount) => `${short(amount)} ${unit}s a second`;
  const isLong = throughput.at(-1).end - throughput[0].start > 12 * 3600;
  const label = `Throughput over time, lately ${format(step(throughput.at(-1)).amount)}`;
  return card(
    "Throughput",
    steps(throughput.map(step), { label, format, formatTime: isLong ? moment : clock }),
  );
}
