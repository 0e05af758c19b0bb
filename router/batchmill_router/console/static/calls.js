// One row of a program: its calls and recorded steps in order, each with what is new in it.

import { hasEnded, nameOf } from "./actions.js";
import { batchPath, here, link } from "./address.js";
import { get } from "./api.js";
import { callSearch, repeatedIn } from "./call-search.js";
import { h } from "./dom.js";
import { counted, whole } from "./format.js";
import { lineForm } from "./line-form.js";
import { live, POLL_SECONDS } from "./live.js";
import { conversation, indented, turn } from "./messages.js";
import { code, empty, facts, heading, loading } from "./parts.js";
import { outcome, textsOf } from "./row.js";
import { lastRead } from "./rows.js";

const AT_ONCE = 0.01; // seconds

export function callsView({ ids: [id, by, which], signal }) {
  document.title = "Row · Batchmill";
  lastRead.address = location.hash;
  const query = new URLSearchParams(here().query);
  const file = query.get("file");
  query.delete("file");
  const start = by === "calls" ? { id: which } : { line: which, ...(file && { file }) };
  const more = callSearch(id, start);
  let began = null; // the present search

  const row = live({
    signal,
    waiting: "Looking for its calls…",
    async load(its) {
      began ??= performance.now();
      const batch = await get(batchPath(id), {}, its); // first, so its end is known to be searched
      const found = batch.batchmill.program ? await more(its) : { calls: [], isAtEnd: true };
      const seconds = (performance.now() - began) / 1000;
      if (found.isAtEnd) began = null;
      return { batch, seconds, ...found };
    },
    draw: (found) => drawn(found, start, query),
    // An open page keeps the service searching for a tenth of the time at most.
    every: ({ batch, isAtEnd, seconds }) =>
      isAtEnd ? !hasEnded(batch) && Math.max(POLL_SECONDS, 10 * seconds) : AT_ONCE,
  });
  row.first.then(() =>
    row.element.querySelector("[aria-current]")?.scrollIntoView({ block: "nearest" }),
  );
  return { nodes: [h("a.back", { href: link(batchPath(id), query) }, "Calls"), row.element] };
}

function drawn({ batch, calls, isAtEnd }, start, query) {
  const { line, file } = calls[0] ?? start;
  const steps = calls.filter((call) => call.step).length;
  const sum = (name) => whole(calls.reduce((all, call) => all + (call.usage?.[name] ?? 0), 0));
  const about = facts([
    ["Batch", h("a", { href: link(batchPath(batch.id)) }, nameOf(batch))],
    ["File", file],
    ["Calls", whole(calls.length - steps)],
    ["Steps", steps > 0 && whole(steps)],
    ["Tokens read", sum("prompt_tokens")],
    ["Tokens written", sum("completion_tokens")],
  ]);
  function shown(call, at) {
    const { number, step } = call;
    const inFull = link(`${batchPath(batch.id)}/rows/${call.id}`, query);
    const title = step ? `Step ${number}: ${step}` : `Call ${number}`;
    const sides = step ? stepSides(call) : callSides(call, calls.slice(0, at));
    return h(
      "section.card",
      { "data-key": call.id, "aria-current": call.id === start.id && "true" },
      h(
        ".tools",
        h("h2", title),
        !step && h("small", noteOn(call), h("a", { href: inFull }, "In full")),
      ),
      h(
        ".sides",
        sides.map((side) => h(".stack", side)),
      ),
    );
  }
  const none = hasEnded(batch) ? "No call is of this line" : "No call is of this line yet";
  return [
    heading(line === undefined ? "Row" : `Line ${line}`, lineForm(batch.id, file)),
    h(".byline", about),
    h(".stack.calls", calls.map(shown)),
    isAtEnd ? !calls.length && empty(none) : loading("Looking for more of its calls…"),
  ];
}

const noteOn = ({ request, usage }) =>
  [
    request?.model,
    usage && `${whole(usage.prompt_tokens)} read, ${whole(usage.completion_tokens)} written`,
  ]
    .filter((each) => typeof each === "string")
    .map((each) => `${each} · `);

function callSides(call, earlier) {
  const { count, from } = repeatedIn(call, earlier);
  const messages = [call.request?.messages ?? []].flat().slice(count);
  const repeated = from && `Repeats ${counted(count, "message")} of call ${from.number}`;
  const choices = call.choices.map((choice) => ({ ...choice, raw: null }));
  return [
    [
      from && h("p.quiet", repeated, messages.length ? ", and then:" : "."),
      conversation(messages),
      textsOf(call.request ?? {}),
    ],
    outcome({ ...call, choices }, turn),
  ];
}

/** A step is stored as a chat: `name(arguments)`, and its value as the answer. */
function stepSides(step) {
  const given = step.request?.messages[0].content.slice(step.step.length + 1, -1);
  const value = step.choices[0]?.content;
  return [
    turn("Arguments", code(indented(given))),
    value ? turn("Result", code(indented(value))) : outcome(step, turn),
  ];
}
