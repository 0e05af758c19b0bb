// The fields for a model and its settings, which a new batch, a rerun and the playground share.

import { parseJson } from "./api.js";
import { h } from "./dom.js";
import { field, select, textarea } from "./parts.js";

/** `values` are by the fields' names. With `unset`, no model need be chosen. */
export function settingsFields(models, values, { unset, placeholder = "Default" } = {}) {
  const options = [...(unset ? [["", unset]] : []), ...models.map(({ id }) => [id, id])];
  const number = (name, limits) =>
    h("input", { type: "number", name, value: values.get(name), placeholder, ...limits });
  const json = { class: "mono", spellcheck: "false", placeholder: '{"seed": 1, "stop": ["END"]}' };
  return [
    field("Model", select({ name: "model" }, options, values.get("model"))),
    h(
      ".pair",
      field("Max tokens", number("max_tokens", { min: 1 })),
      field("Temperature", number("temperature", { min: 0, step: "any" })),
    ),
    h(
      "details",
      { open: Boolean(values.get("more")) },
      h("summary", "More settings"),
      field("Other request fields, as JSON", textarea("more", values.get("more"), json)),
    ),
  ];
}

export const systemField = (values) =>
  field(
    "System message",
    textarea("system", values.get("system"), { rows: 2, placeholder: "None" }),
  );

export class FormError extends Error {}

export function objectIn(text, what) {
  let value;
  try {
    value = parseJson(text);
  } catch (error) {
    throw new FormError(`${what} must be JSON. ${error.message}`);
  }
  if (!text.trim().startsWith("{")) throw new FormError(`${what} must be an object, in braces.`);
  return value;
}

/** The request fields that the form sets. */
export function overridesIn(values) {
  const more = values.get("more")?.trim();
  const numbers = ["max_tokens", "temperature"].filter((name) => values.get(name));
  return {
    ...(more && objectIn(more, "The other request fields")),
    ...Object.fromEntries(numbers.map((name) => [name, Number(values.get(name))])),
  };
}
