// Tokens and GPU time by owner and day, and what each owner stores, against the quotas.

import { here, remember } from "./address.js";
import { get } from "./api.js";
import { cachesTable, largestCaches } from "./caches.js";
import { h } from "./dom.js";
import { counted, money, percent, short, size, whole } from "./format.js";
import { IDLE_POLL_SECONDS, live } from "./live.js";
import { card, empty, facts, heading, select, table } from "./parts.js";
import { bar, columns } from "./plots.js";
import { oldestUploads, uploadsTable } from "./uploads.js";

const CARDS = 100;
const PERIODS = ["7", "30", "90"];
const COLUMNS = [
  ["Day (UTC)", "lead"],
  ["Owner", "name"],
  ["Rows", "number"],
  ["Tokens read", "number"],
  ["Tokens written", "number"],
  ["Counted", "number"],
  ["Of the quota", "number"],
  ["GPU-seconds", "number"],
  ["Cost", "number"],
];

const COUNTED =
  "A quota counts the tokens read and written, less those that identical rows and caches saved.";

const tokensIn = (usage) => usage.prompt_tokens + usage.completion_tokens;
const countedIn = (entry) => (entry ? tokensIn(entry.usage) - tokensIn(entry.shared_usage) : 0);
const totalOf = (entries) => entries.reduce((sum, entry) => sum + countedIn(entry), 0);
const period = () => PERIODS.find((days) => days === here().query.get("days")) ?? "30";

/** Oldest first. */
function lastDays(count) {
  const day = (back) => new Date(Date.now() - back * 86_400_000).toISOString().slice(0, 10);
  return Array.from({ length: count }, (_, at) => day(count - 1 - at));
}

export function usageView({ me, signal }) {
  const report = live({
    signal,
    async load(its) {
      const days = lastDays(Number(period()));
      const { data } = await get("/usage", { by: "owner,day", since: days[0] }, its);
      const byOwner = new Map([[me.owner, []], ...Map.groupBy(data, ({ owner }) => owner)]);
      const ranked = [...byOwner].sort(([, a], [, b]) => totalOf(b) - totalOf(a)).slice(0, CARDS);
      const owners = await get("/me", { owner: ranked.map(([owner]) => owner) }, its);
      const [uploads, caches] = await Promise.all([oldestUploads(its), largestCaches(its)]);
      return { days, data, ranked, ...owners, uploads, caches };
    },
    draw({ days, data, ranked, limits, used, uploads, caches }) {
      const limitsOf = (owner) =>
        (Object.hasOwn(limits, owner) ? limits[owner] : limits.default) ?? {};
      const most = data.reduce((top, entry) => Math.max(top, countedIn(entry)), 0);
      const newestFirst = data.toSorted(
        (a, b) => b.day.localeCompare(a.day) || countedIn(b) - countedIn(a),
      );
      const titles = data.some(({ cost }) => cost) ? COLUMNS : COLUMNS.slice(0, -1);
      const rows = newestFirst.map((entry) =>
        cells(entry, limitsOf(entry.owner).tokens_per_day).slice(0, titles.length + 1),
      );
      const cardOf = ([owner, entries]) =>
        card(
          owner,
          tokens(entries, days, most, limitsOf(owner)),
          held(used[owner], limitsOf(owner)),
        );
      return [
        h(".plots", ranked.map(cardOf)),
        cachesTable(caches, report.refresh),
        uploadsTable(uploads, report.refresh),
        rows.length
          ? [h("h2", "By day"), table("Usage by day", titles, rows), h("small", COUNTED)]
          : empty("No tokens were used in these days"),
      ];
    },
    every: () => IDLE_POLL_SECONDS,
  });

  function onchange(event) {
    remember({ days: event.target.value });
    report.restart();
  }

  const options = PERIODS.map((days) => [days, `Last ${days} days`]);
  const choice = select({ "aria-label": "Period", onchange }, options, period());
  return { nodes: [heading("Usage", choice), report.element] };
}

/** Every owner's plot goes up to `most`, so that they can be compared. */
function tokens(entries, days, most, limits) {
  const on = (day) => countedIn(entries.find((entry) => entry.day === day));
  const [today, quota] = [on(days.at(-1)), limits.tokens_per_day];
  const hasQuota = Number.isInteger(quota);
  const used = hasQuota
    ? `${short(today)} of ${short(quota)} tokens today`
    : `${short(today)} tokens today, with no quota`;
  const column = (day) => ({ amount: on(day), title: `${day}: ${counted(on(day), "token")}` });
  return [
    h("p", used, h("small", `${short(totalOf(entries))} in these ${days.length} days`)),
    hasQuota && bar([[today >= quota ? "bad" : "good", today]], quota, used),
    entries.length > 0 && [
      columns(days.map(column), (amount) => `${short(amount)} tokens a day`, most),
      h(".ends", h("span", days[0]), h("span", "Today")),
    ],
  ];
}

function held(used, limits) {
  const of = (name, format) => {
    const limit = limits[`max_${name}`];
    return format(used[name]) + (Number.isInteger(limit) ? ` of ${format(limit)}` : "");
  };
  return facts([
    ["Stored", of("stored_bytes", size)],
    ["Unfinished rows", of("pending_rows", whole)],
    ["Priority over others", limits.max_priority > 0 && `Up to ${limits.max_priority}`],
  ]);
}

function cells(entry, quota) {
  const { day, owner, succeeded, failed, usage } = entry;
  return [
    `${day} ${owner}`,
    day,
    owner,
    ...[succeeded + failed, usage.prompt_tokens, usage.completion_tokens, countedIn(entry)].map(
      whole,
    ),
    quota > 0 && percent(countedIn(entry) / quota),
    short(entry.gpu_seconds),
    entry.cost && money(entry.cost),
  ];
}
