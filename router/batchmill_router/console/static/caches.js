// The caches of answers, which count towards what their owners may store.

import { get, remove } from "./api.js";
import { ask } from "./dialogs.js";
import { h } from "./dom.js";
import { moment, size, whole } from "./format.js";
import { button, table } from "./parts.js";

const SHOWN = 100;
const COLUMNS = [
  ["Cache", "lead"],
  ["Owner", "name"],
  ["Answers", "number"],
  ["Size", "number"],
  ["Last used"],
  ["", "number"],
];

export async function largestCaches(signal) {
  const { data } = await get("/caches", {}, signal);
  return data.toSorted((a, b) => b.bytes - a.bytes);
}

export function cachesTable(caches, onDeleted) {
  const erase = ({ name, owner }) =>
    ask({
      title: "Delete this cache?",
      body: [
        h("p.subject", name),
        h("p", "Batches keep their results, but the next one runs all of its rows again."),
      ],
      verb: "Delete the cache",
      isLoss: true,
      async act() {
        await remove("/caches", { name, owner });
        await onDeleted();
      },
    });

  const cells = (cache) => [
    JSON.stringify([cache.owner, cache.name]),
    cache.name,
    cache.owner,
    whole(cache.answers),
    size(cache.bytes),
    moment(Date.parse(cache.used_at) / 1000),
    button("Delete…", () => erase(cache), { "aria-label": `Delete the cache ${cache.name}` }),
  ];

  if (!caches.length) return null;
  return [
    h("h2", "Caches of answers"),
    table("Caches of answers", COLUMNS, caches.slice(0, SHOWN).map(cells)),
    caches.length > SHOWN && h("small", `These are the largest ${SHOWN}.`),
  ];
}
