// Finding the calls and steps of a program's row, which lie spread over its batch.

import { batchPath } from "./address.js";
import { get } from "./api.js";
import { isObject } from "./dom.js";
import { findRows } from "./rows.js";

const PAGE = 24;
const NEAR = 256; // parcels before a call, in which its row has most likely begun

/** `start` is the `id` of one of the calls, or the row's `line` with any `file`. */
export function callSearch(batch, start) {
  const [path, found] = [batchPath(batch), new Map()];
  let place = start.id ? null : start;
  let after = null;

  async function read(id, signal) {
    const call = await get(`${path}/rows/${id}`, {}, signal);
    const number = Number(call.custom_id.split("/").at(-1));
    found.set(id, { ...call, number, step: call.metadata?.step, said: saidIn(call) });
    return call;
  }

  /** A line has no index, so on a large batch this looks near the call before it looks far. */
  async function findStart(signal) {
    const { line, file } = await read(start.id, signal);
    const its = { line: String(line), file };
    for (let back = NEAR; back < Number.parseInt(start.id, 10); back *= 8) {
      const from = `${Number.parseInt(start.id, 10) - back}-0`;
      const [first] = (await findRows(batch, its, from, 1, signal)).rows;
      if (first.custom_id.endsWith("/1")) return [its, from];
    }
    return [its, null];
  }

  /** Searches on for about a second. Once it is at the end, the next call finds what is new. */
  async function more(signal) {
    if (!place) [place, after] = await findStart(signal);
    const limit = "file" in place ? PAGE : 1; // the first call then settles the file
    const page = await get(`${path}/rows`, { ...place, after, limit }, signal);
    const open = [...found.values()].filter((call) => call.state === "unfinished");
    for (const { id } of [...open, ...page.data.filter(({ id }) => !found.has(id))]) {
      place = { ...place, file: (await read(id, signal)).file };
    }
    after = page.after ?? page.data.at(-1)?.id ?? after;
    const calls = [...found.values()].sort((a, b) => a.number - b.number);
    return { calls, isAtEnd: !page.after };
  }

  return more;
}

/** Its messages and its answer, each as a text that is equal where a later call repeats it. */
function saidIn({ request, choices }) {
  const text = (message) =>
    JSON.stringify(
      isObject(message)
        ? [message.role, message.content || "", [message.tool_calls ?? []].flat().map(called)]
        : message,
    );
  const answer = choices.slice(0, 1).map((choice) => ({ ...choice, role: "assistant" }));
  return [...[request?.messages ?? []].flat(), ...answer].map(text);
}

const called = (call) => [call?.function?.name, call?.function?.arguments];

/** The latest of the `earlier` calls that has the most of its first messages, and how many. */
export function repeatedIn(call, earlier) {
  const asked = call.said.slice(0, call.choices.length ? -1 : undefined);
  let most = { count: 0 };
  for (const other of earlier) {
    const differs = asked.findIndex((text, at) => text !== other.said[at]);
    const count = differs < 0 ? asked.length : differs;
    if (count && count >= most.count) most = { count, from: other };
  }
  return most;
}
