// A conversation, and what the model made of it.

import { parseJson } from "./api.js";
import { h, isObject } from "./dom.js";
import { asText, cut, percent } from "./format.js";
import { code, notice, prose } from "./parts.js";
import { flagWords } from "./words.js";

const IMAGE = /^data:image\/(png|jpeg|webp|gif);base64,/;
const INVISIBLE = /([^\P{C}\n\t]+)/u;
const RAW_KINDS = {
  reasoning: "Reasoning",
  content: "Answer",
  tool_calls: "Tool calls",
  removed: "Removed",
  unknown: "What was removed could not be told",
};

export const turn = (role, ...body) => h(".turn", h("h3", role), body);

/** A refused row's request can have any shape. */
export function conversation(messages) {
  const message = (each) =>
    isObject(each)
      ? turn(asText(each.role), [each.content ?? []].flat().map(part), toolCalls(each.tool_calls))
      : turn("?", code(asText(each, 2)));
  return [messages].flat().map(message);
}

function part(content) {
  const url = content?.image_url?.url;
  if (typeof url === "string" && IMAGE.test(url))
    return h("img.given", { src: url, alt: "An image in the message" });
  const text = content?.text ?? content;
  return typeof text === "string" ? prose(text) : code(cut(asText(content, 2), 2000));
}

function toolCalls(calls) {
  const call = (each) =>
    h(
      ".call",
      h("strong", asText(each?.function?.name)),
      code(indented(each?.function?.arguments)),
    );
  return [calls ?? []].flat().map(call);
}

export function indented(json) {
  try {
    return asText(parseJson(json), 2);
  } catch {
    return asText(json, 2);
  }
}

/** A choice's reasoning, answer, calls, confidence and flags. */
export function answer(choice) {
  const flag = (name) => notice("warn", flagWords(name)[0], flagWords(name).slice(1).join(" "));
  const sure = ([name, share]) =>
    h("li", `${name}: ${share === null ? "not measured" : `${percent(share)} sure`}`);
  const confidence = Object.entries(choice.confidence ?? {});
  return [
    choice.flags.map(flag),
    choice.reasoning &&
      h(
        "details.turn.reasoning",
        { open: true },
        h("summary", "Reasoning"),
        prose(choice.reasoning),
      ),
    choice.content && h(".answer", prose(choice.content)),
    choice.tool_calls.length > 0 && turn("Tool calls", toolCalls(choice.tool_calls)),
    confidence.length > 0 && turn("Confidence", h("ul.plain", confidence.map(sure))),
  ].map((each) => each || null);
}

/** What the model wrote, with each part marked and what has no glyph spelled out. */
export function rawText(parts) {
  const point = (character) => character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");
  const spelled = (text) => [...text].map((each) => h("span.point", `U+${point(each)}`));
  const visible = (text) =>
    text.split(INVISIBLE).map((piece, at) => (at % 2 ? spelled(piece) : piece));
  const marked = ({ kind, text }) =>
    kind === "removed"
      ? h("del.removed", { title: RAW_KINDS[kind] }, visible(text.replaceAll("\n", "↵\n")))
      : h(`span.${kind}`, { title: RAW_KINDS[kind] }, visible(text));
  const kinds = Object.keys(RAW_KINDS).filter((kind) => parts.some((each) => each.kind === kind));
  return [
    h("pre.code.raw", { tabindex: 0 }, parts.map(marked)),
    kinds.some((kind) => kind !== "content") &&
      h(
        ".raw.legend",
        kinds.map((kind) => h(`span.${kind}`, RAW_KINDS[kind])),
      ),
  ];
}
