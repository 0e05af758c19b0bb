// A file's first records, and its first rows as the model will see them.

import { h } from "./dom.js";
import { asText, counted, cut, whole } from "./format.js";
import { button, code, notice, stat, table } from "./parts.js";

const RECORDS_SHOWN = 5;
const ERRORS_SHOWN = 3;

export function recordsTable({ columns, data }) {
  const cell = (value) => value !== null && h("bdi", cut(asText(value), 120));
  const record = (each, at) => [at, ...columns.map((c) => Object.hasOwn(each, c) && cell(each[c]))];
  const [heads, rows] = [columns.map((name) => [name]), data.slice(0, RECORDS_SHOWN).map(record)];
  return h(".sheet", { tabindex: 0 }, table("The file's first records", heads, rows, null));
}

/** `place.at` is the row that is shown, which stays the same as the prompt is edited. */
export function checkedRows({ data, contexts, warnings }, place, redraw) {
  const counts = data.map((row) => row.prompt_tokens).filter((count) => count !== null);
  const failing = data.filter((row) => row.error);
  const at = Math.min(place.at, data.length - 1);
  const row = data[at];
  const step = (by) => () => {
    place.at = (at + by + data.length) % data.length;
    redraw();
  };
  const move = (text, by) => button(text, step(by), { disabled: data.length < 2 });
  const failures = failing.slice(0, ERRORS_SHOWN).map(({ error }) => error.message);
  return h(
    ".stack",
    warnings.map((warning) => notice("warn", "Take note", warning)),
    failing.length > 0 &&
      notice(
        "bad",
        `${whole(failing.length)} of the first ${counted(data.length, "row")} would fail`,
        ...failures,
      ),
    counts.length > 0 &&
      h(
        "dl.stats",
        stat(
          "Tokens a prompt",
          whole(counts.reduce((a, b) => a + b) / counts.length),
          `mean of the first ${counted(counts.length, "row")}`,
        ),
        stat("Longest", whole(Math.max(...counts))),
        stat("Context", whole(Math.min(...Object.values(contexts)))),
      ),
    row && [
      h(
        ".tools",
        h(
          "strong",
          `Line ${row.line}`,
          row.prompt_tokens !== null && `: ${counted(row.prompt_tokens, "token")}`,
        ),
        h(".actions", move("Previous", -1), move("Next", 1)),
      ),
      code(row.prompt ?? row.error?.message ?? asText(row.request, 2)),
    ],
  );
}
