// What serves each model, and how much waits for it.

import { link } from "./address.js";
import { get } from "./api.js";
import { h } from "./dom.js";
import { duration, percent, whole } from "./format.js";
import { live, POLL_SECONDS } from "./live.js";
import { empty, heading, table, tag } from "./parts.js";

const COLUMNS = [
  ["Model", "lead"],
  ["Replicas"],
  ["Backlog in rows", "number"],
  ["Longest wait", "number"],
  ["Tokens a second", "number"],
  ["KV cache", "number"],
];

export function fleetView({ signal }) {
  const list = live({
    signal,
    load: (its) => get("/fleet", {}, its),
    draw: ({ data }) =>
      data.length
        ? table("Models", COLUMNS, data.map(cells))
        : empty("No service is running a model"),
    every: () => POLL_SECONDS,
  });
  return { nodes: [heading("Fleet"), list.element] };
}

function cells(report) {
  const { model, ready, loading, failed, backlog, kv_cache_use: cache } = report;
  return [
    model,
    [h("a", { href: link("/batches", { model }) }, model), h("small", report.scaling)],
    h(
      ".tags",
      tag(ready ? "good" : "idle", `${ready} ready`),
      loading > 0 && tag("warn", `${loading} loading`),
      failed > 0 && tag("bad", `${failed} failed to load`),
    ),
    whole(backlog),
    backlog > 0 && duration(report.oldest_seconds),
    whole(report.tokens_per_second),
    cache !== null && percent(cache),
  ];
}
