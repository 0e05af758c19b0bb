// The API's names in plain words.

import { whole } from "./format.js";

const table = (entries) => new Map(Object.entries(entries));

/** Each has a name, what it means, and what to do. */
const FLAGS = table({
  truncated: ["Cut short", "A limit on tokens was reached before the end.", "Allow more tokens."],
  unclosed_reasoning: [
    "Never left its reasoning",
    "The model was still reasoning when it stopped, so there is no answer.",
    "Allow more tokens, or turn reasoning off.",
  ],
  invalid_tool_call: [
    "Bad tool call",
    "A call is malformed, missing or one too many, or names a tool that was not on offer.",
    'Try "tool_choice" set to "required".',
  ],
  schema_mismatch: [
    "Does not fit the schema",
    "The answer, or a call's arguments, break a rule of the schema.",
    "If it was also cut short, allow more tokens. Otherwise stress the rule in the prompt.",
  ],
  sanitized: [
    "Characters removed",
    "A control character, a special token or half a character was taken out.",
    "That is usually harmless, and the raw text shows what went.",
  ],
  repetition: [
    "Repeats itself",
    "The text ends in a loop.",
    'Try a higher temperature or a "repetition_penalty".',
  ],
  empty: ["Empty", "There is no answer and no call.", "Check the prompt and the stop strings."],
  stray_markup: [
    "Markup left in",
    "The answer has some of the model's own markup, which was not understood.",
    "Compare it with the raw text.",
  ],
  input_shortened: [
    "Input shortened",
    "The prompt did not fit, so the model read only a part of the text.",
    "If the rest matters, use a model with a longer context, or split the text.",
  ],
});

const NAMES = table({
  "state:succeeded": "Answered",
  "state:failed": "Failed",
  "state:unfinished": "Unfinished",
  "state:escalated": "Escalated",
  "finish:stop": "Ended by itself",
  "finish:length": "Reached the limit",
  "finish:tool_calls": "Called a tool",
  "error:invalid_json_line": "Not a JSON object",
  "error:duplicate_custom_id": "Id used twice",
  "error:context_length_exceeded": "Prompt too long",
  "error:invalid_image_url": "Image is a link",
  "error:engine_killer": "Killed the engine",
});

export const STATES = table({
  validating: "Reading file",
  queued: "Queued",
  running: "Running",
  paused: "Paused",
  completed: "Completed",
  cancelled: "Cancelled",
  expired: "Expired",
  failed: "Failed",
});

const spelledOut = (code) => code.replaceAll("_", " ").replace(/^./, (c) => c.toUpperCase());

export const titleOf = (unit) => (unit === "call" ? "Calls and steps" : "Rows");

export const flagWords = (flag) => FLAGS.get(flag) ?? [spelledOut(flag), "", ""];

/** "label:mood=glad" has the kind "label", the name "mood=glad", a field and a value. */
export const splitFacet = (facet) =>
  facet.match(/^(?<kind>[^:]*):?(?<name>(?<field>[^=]*)(?:=(?<value>.*))?)$/s).groups;

export function facetName(facet) {
  const { kind, name, field, value } = splitFacet(facet);
  const number = Number(name);
  switch (kind) {
    case "flag":
      return flagWords(name)[0];
    case "tokens":
      if (number < 2) return number ? "1 token" : "0 tokens";
      return `${whole(number)}–${whole(number * 2 - 1)} tokens`;
    case "confidence":
      return `${whole(number * 100)}–${whole(number * 100 + 10)}% sure`;
    case "label":
      return `${field}: ${value}`;
    case "column":
    case "answer":
      return `${field}: ${value || "none"}`;
    case "doubt":
      return `${field}: below ${Number((value * 100).toPrecision(12))}% sure`;
    default:
      return NAMES.get(facet) ?? spelledOut(name || facet);
  }
}
