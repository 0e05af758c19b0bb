// One row: what was asked, what came back, and what the model really wrote.

import { nameOf, unitOf } from "./actions.js";
import { batchPath, here, link } from "./address.js";
import { get } from "./api.js";
import { toast } from "./dialogs.js";
import { h, isObject } from "./dom.js";
import { asText, counted, short, whole } from "./format.js";
import { live, POLL_SECONDS } from "./live.js";
import { answer, conversation, rawText, turn } from "./messages.js";
import { button, card, code, facts, heading, notice, prose } from "./parts.js";
import { findRows, lastRead, listingHere, nameOfRow } from "./rows.js";
import { facetName } from "./words.js";

const TEXTS = { prompt: "Prompt", input: "Input", query: "Query", documents: "Documents" };

export function rowView({ ids: [batch, id], signal }) {
  document.title = "Row · Batchmill";
  const path = batchPath(batch);
  const isNext = lastRead.address !== null;
  lastRead.address = location.hash;

  async function next() {
    const { rows } = await findRows(batch, listingHere(), id, 1, signal);
    if (rows.length) location.replace(link(`${path}/rows/${rows[0].id}`, here().query));
    else toast("This is the last row that matches.");
  }

  const row = live({
    signal,
    load: (its) => Promise.all([get(`${path}/rows/${id}`, {}, its), get(path, {}, its)]),
    draw: ([found, its]) => [
      heading(nameOfRow(found), button(`Next ${unitOf(its)}`, next)),
      drawn(found, its),
    ],
    every: ([found]) => (found.state === "unfinished" || found.awaits_retry) && 2 * POLL_SECONDS,
  });
  if (isNext) row.first.then(() => row.element.querySelector(".heading button")?.focus());
  const { query } = here();
  const back = query.has("trial") ? ["/new", "New batch"] : [path, "Rows"];
  return { nodes: [h("a.back", { href: link(back[0], query) }, back[1]), row.element] };
}

function drawn(row, batch) {
  const { usage } = row;
  const calls = link(`${batchPath(batch.id)}/calls/${row.id}`, here().query);
  const toCalls = h("a", { href: calls }, `${row.line}, with all its calls`);
  const about = facts([
    ["Batch", h("a", { href: link(batchPath(batch.id)) }, nameOf(batch))],
    ["File", row.file],
    ["Line", batch.batchmill.program ? toCalls : row.line],
    ["Finish reason", row.finish_reason && facetName(`finish:${row.finish_reason}`)],
    ["Tokens read", usage && whole(usage.prompt_tokens)],
    ["Tokens written", usage && whole(usage.completion_tokens)],
    ["Attempts", row.attempts > 1 && row.attempts],
  ]);
  return [h(".byline", about), h(".sides", h(".stack", asked(row)), h(".stack", outcome(row)))];
}

/** What a request gives the model in place of messages. */
export function textsOf(request) {
  const listed = (value) =>
    Array.isArray(value) && typeof value[0] === "string" ? value : [value];
  const text = (name) =>
    turn(
      TEXTS[name],
      listed(request[name]).map((each) => prose(asText(each))),
    );
  return Object.keys(TEXTS)
    .filter((name) => name in request)
    .map(text);
}

function asked({ request, metadata }) {
  const { messages, ...others } = request ?? {};
  const settings = Object.entries(others).filter(([name]) => !Object.hasOwn(TEXTS, name));
  const shown = (value) => (value instanceof Object ? code : prose)(asText(value, 2));
  const pairs = (entries) => facts(entries.map(([name, value]) => [name, shown(value)]));
  const data = isObject(metadata) ? Object.entries(metadata) : [["metadata", metadata]];
  return [
    card(
      "Conversation",
      messages !== undefined && conversation(messages),
      textsOf(others),
      !request && h("p.quiet", "The request is not kept with this result."),
    ),
    settings.length > 0 && card("Settings", pairs(settings)),
    metadata !== null && data.length > 0 && card("The row's own data", pairs(data)),
  ];
}

/** Under its first line, the error of a program's row has a traceback. */
function cause({ message }) {
  const [first, ...rest] = message.split("\n");
  return [first, rest.length > 0 && code(rest.join("\n"))];
}

/** Each part is put in a `frame` with its title. */
export function outcome(row, frame = card) {
  const { error, retry_error: retryError, choices, embeddings, ranking } = row;
  const choice = (each) => {
    const number = choices.length > 1 ? ` ${each.index + 1}` : "";
    return [
      frame(`Answer${number}`, answer(each)),
      each.mismatch && notice("warn", "Why it does not fit the schema", each.mismatch),
      each.raw && frame(`Raw text${number}`, rawText(each.raw)),
    ];
  };
  const vector = ({ size, start }) =>
    turn(
      counted(size, "number"),
      code(`${start.map(short).join(", ")}${size > start.length ? ", …" : ""}`),
    );
  const ranked = (each) =>
    turn(
      `Document ${each.index + 1}, score ${short(each.relevance_score)}`,
      prose(each.document?.text ?? ""),
    );
  return [
    row.state === "unfinished" && notice("info", "There is no result yet"),
    row.awaits_retry &&
      notice("info", "A rerun of this row has not finished", "This is its earlier result."),
    error && notice("bad", facetName(`error:${error.code}`), cause(error)),
    retryError && notice("warn", "A rerun failed, so the earlier answer stays", retryError.message),
    !choices.length && row.flags.length > 0 && answer({ flags: row.flags, tool_calls: [] }),
    choices.map(choice),
    embeddings.length > 0 && frame("Embeddings", embeddings.map(vector)),
    ranking.length > 0 && frame("Ranking", ranking.map(ranked)),
  ];
}
