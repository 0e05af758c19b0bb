// A batch's rows counted by facet. Each count is a link to its rows.

import { linkHere } from "./address.js";
import { h } from "./dom.js";
import { conditionsOf, filterHere, NO_FILTER } from "./filter.js";
import { counted, whole } from "./format.js";
import { card, loading } from "./parts.js";
import { bar, columns } from "./plots.js";
import { facetName, flagWords, splitFacet, titleOf } from "./words.js";

const SHOWN = 6; // counts in a card; the rest fold away
const MIN_BARS = 6;
const TONES = { flag: "warn", error: "bad", "state:failed": "bad", "state:unfinished": "idle" };

const isChosen = (facet) => filterHere().where.includes(facet);

/** Counts are within the filter, so a click narrows it. A second click widens it again. */
function linkTo(facet) {
  const { where } = filterHere();
  const next = isChosen(facet) ? where.filter((each) => each !== facet) : [...where, facet];
  return { href: linkHere({ where: next, after: null }) };
}

export function scopeOfCounts({ rows, isPartial }, total, unit) {
  const conditions = conditionsOf(filterHere()).join(" · ");
  if (!conditions) return null;
  if (isPartial) return loading(`Counting: ${counted(rows, unit)} so far…`);
  const clear = h("a", { href: linkHere(NO_FILTER) }, "Clear the filters");
  const matching = h("strong", `${whole(rows)} of ${counted(total, unit)}`);
  return h("p.scope", { role: "status" }, "Counts within ", matching, `: ${conditions}. `, clear);
}

const ofKind = (facets, wanted) =>
  Object.entries(facets)
    .map(([facet, rows]) => ({ facet, rows, ...splitFacet(facet) }))
    .filter(({ kind }) => kind === wanted);

export function lengthsCard(facets, unit) {
  const starts = ofKind(facets, "tokens").map(({ name }) => Number(name));
  if (!starts.length) return card("Output lengths", h("p.quiet", "No text has been written."));
  const bars = [];
  const first = Math.min(...starts);
  const last = Math.max(...starts, (first || 1) * 2 ** (MIN_BARS - 1));
  for (let start = first; start <= last; start = start * 2 || 1) {
    const facet = `tokens:${start}`;
    const amount = facets[facet] ?? 0;
    bars.push({
      amount,
      title: `${facetName(facet)}: ${counted(amount, unit)}`,
      tick: start < 1024 ? start : `${start / 1024}K`,
      link: amount > 0 && linkTo(facet),
      isChosen: isChosen(facet),
    });
  }
  const plot = columns(bars, (rows) => counted(rows, unit));
  return card("Output lengths", plot, h("small.axis", "Tokens in the answer"));
}

export function countCards({ facets, rows: total }, unit) {
  const mostFirst = (counts) => counts.toSorted((a, b) => b.rows - a.rows);
  const labels = Map.groupBy(ofKind(facets, "label"), ({ field }) => `Label: ${field}`);
  const groups = [
    [titleOf(unit), mostFirst(ofKind(facets, "state"))],
    ["Flags", mostFirst(ofKind(facets, "flag")), "No answer is flagged."],
    ["Errors", mostFirst(ofKind(facets, "error"))],
    ["Finish reasons", mostFirst(ofKind(facets, "finish"))],
    ...[...labels].map(([title, its]) => [title, mostFirst(its)]),
    ["Confidence", ofKind(facets, "confidence")],
  ];
  const group = ([title, counts, ifNone]) =>
    counts.length
      ? card(title, listed(counts, total))
      : ifNone && card(title, h("p.quiet", ifNone));
  return h(".counts", groups.map(group));
}

function listed(counts, total) {
  const count = ({ facet, kind, name, rows, value }) =>
    h(
      "a.count",
      {
        ...linkTo(facet),
        title: kind === "flag" ? flagWords(name)[1] : name,
        "aria-current": isChosen(facet) && "true",
        "data-key": facet,
      },
      h("span.what", value === "" ? '""' : (value ?? facetName(facet))),
      h("span.number", whole(rows)),
      bar([[TONES[facet] ?? TONES[kind] ?? "good", rows]], total),
    );
  const [first, rest] = [counts.slice(0, SHOWN), counts.slice(SHOWN)];
  const more = h("details", h("summary", `${rest.length} more`), rest.map(count));
  return [first.map(count), rest.length > 0 && more];
}
