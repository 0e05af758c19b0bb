// Tokens by owner and day, against each owner's quota.

import { here, remember } from "./address.js";
import { get } from "./api.js";
import { h } from "./dom.js";
import { counted, percent, short, size, whole } from "./format.js";
import { IDLE_POLL_SECONDS, live } from "./live.js";
import { card, empty, facts, heading, select, table } from "./parts.js";
import { bar, columns } from "./plots.js";

const PERIODS = ["7", "30", "90"];
const COLUMNS = [
  ["Day (UTC)", "lead"],
  ["Owner", "name"],
  ["Rows", "number"],
  ["Tokens read", "number"],
  ["Tokens written", "number"],
  ["Counted", "number"],
  ["Of the quota", "number"],
];

const tokensIn = (usage) => usage.prompt_tokens + usage.completion_tokens;
const countedIn = (entry) => (entry ? tokensIn(entry.usage) - tokensIn(entry.shared_usage) : 0);
const period = () => PERIODS.find((days) => days === here().query.get("days")) ?? "30";

/** Oldest first. */
function lastDays(count) {
  const day = (back) => new Date(Date.now() - back * 86_400_000).toISOString().slice(0, 10);
  return Array.from({ length: count }, (_, at) => day(count - 1 - at));
}

export function usageView({ me, signal }) {
  const limits = new Map(Object.entries(me.limits));
  const limitsOf = (owner) => limits.get(owner) ?? limits.get("default") ?? {};
  const report = live({
    signal,
    async load(its) {
      const days = lastDays(Number(period()));
      return { days, ...(await get("/usage", { by: "owner,day", since: days[0] }, its)) };
    },
    draw({ days, data }) {
      const byOwner = new Map([[me.owner, []], ...Map.groupBy(data, ({ owner }) => owner)]);
      const cards = [...byOwner].map(([owner, its]) =>
        ownerCard(owner, its, days, limitsOf(owner)),
      );
      const newestFirst = data.toSorted((a, b) => b.day.localeCompare(a.day));
      const rows = newestFirst.map((entry) => cells(entry, limitsOf(entry.owner).tokens_per_day));
      return [
        h(".plots", cards),
        rows.length
          ? table("Usage by day", COLUMNS, rows)
          : empty("No tokens were used in these days"),
        rows.length > 0 &&
          h(
            "small",
            "A quota counts the tokens read and written, less those that identical rows saved.",
          ),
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

function ownerCard(owner, entries, days, limits) {
  const on = (day) => countedIn(entries.find((entry) => entry.day === day));
  const [today, quota] = [on(days.at(-1)), limits.tokens_per_day];
  const hasQuota = quota !== undefined;
  const used = hasQuota
    ? `${short(today)} of ${short(quota)} tokens today`
    : `${short(today)} tokens today, with no quota`;
  const column = (day) => ({ amount: on(day), title: `${day}: ${counted(on(day), "token")}` });
  return card(
    owner,
    h("p", used),
    hasQuota && bar([[today >= quota ? "bad" : "good", today]], quota, used),
    entries.length > 0 && [
      columns(days.map(column), (tokens) => `${short(tokens)} tokens a day`),
      h(".ends", h("span", days[0]), h("span", "Today")),
    ],
    facts([
      ["Most unfinished rows", "max_pending_rows" in limits && whole(limits.max_pending_rows)],
      ["Most stored", "max_stored_bytes" in limits && size(limits.max_stored_bytes)],
      ["Highest priority", limits.max_priority],
    ]),
  );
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
  ];
}
