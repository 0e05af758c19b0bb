// The form that says how a file's records become requests.

import { h, isObject } from "./dom.js";
import { button, checkbox, field, select, textarea } from "./parts.js";
import { FormError, objectIn, overridesIn, settingsFields, systemField } from "./settings.js";

const USES = [
  ["prompt", "Write a prompt for each record"],
  ["requests", "Send the records as they are, since they are requests"],
  ["embed", "Embed a text of each record"],
];
const ANSWERS = [
  ["", "Any text"],
  ["choices", "One of a few choices"],
  ["schema", "JSON that fits a schema"],
];
const JINJA_WORDS = /^(row|true|false|none|and|or|not|in|is|if|else|self)$/i;

export function likelyUse(filename, [first]) {
  const isText = /\.jsonl?\b/i.test(filename) && ("prompt" in first || "input" in first);
  return isText || isObject(first.body) || "messages" in first ? "requests" : "prompt";
}

function placeholderFor(column) {
  const isName = /^[A-Za-z_]\w*$/.test(column) && !JINJA_WORDS.test(column);
  return `{{ ${isName ? column : `row[${JSON.stringify(column)}]`} }}`;
}

/** `values` are what the fields held, by name. `problem` goes under the prompt. */
export function batchForm({ file, records: { columns, data }, models, values, problem }) {
  const likely = likelyUse(file.filename, data);
  const prompt = textarea("prompt", values.get("prompt"), {
    rows: 5,
    placeholder: `Summarise in five words: ${placeholderFor(columns.at(-1) ?? "text")}`,
  });

  function insert(column) {
    prompt.setRangeText(placeholderFor(column), prompt.selectionStart, prompt.selectionEnd, "end");
    prompt.focus();
    prompt.dispatchEvent(new Event("input", { bubbles: true }));
  }

  const only = (uses, ...parts) => h(".stack", { "data-for": uses }, parts);
  const chosen = (name, options, usual) => select({ name }, options, values.get(name) ?? usual);
  /** One that was chosen for another file stays, and the check says that it is missing. */
  const columnsFor = (name) => [...new Set([...columns, ...values.getAll(name)])];
  const use = chosen("use", USES, likely);
  const rowsMayNameModels = models.length > 1 && likely === "requests";
  const answers = chosen("answers", ANSWERS);
  const schema = {
    rows: 6,
    class: "mono",
    spellcheck: "false",
    placeholder: '{"type": "object", "properties": {}}',
  };
  const form = h(
    "form.stack",
    { onsubmit: (event) => event.preventDefault() },
    field("What to do", use),
    only(
      "prompt embed",
      field("Prompt", prompt, "A column's name in double braces stands for its value."),
      h(
        ".chips",
        { role: "group", "aria-label": "Put a column in the prompt" },
        columns.map((c) => button(c, () => insert(c))),
      ),
    ),
    problem,
    only(
      "prompt embed",
      only("prompt", systemField(values)),
      field(
        "Name the rows by",
        chosen("id_column", [["", "Their number"], ...columnsFor("id_column").map((c) => [c, c])]),
      ),
      field(
        "If a row is too long for the model",
        chosen("shorten", [
          ["", "It fails"],
          ...columnsFor("shorten").map((c) => [c, `Shorten ${c}`]),
        ]),
      ),
    ),
    only(
      "prompt requests",
      field("The answer is", answers),
      only(
        "choices",
        field("Choices, one on each line", textarea("choices", values.get("choices"))),
      ),
      only(
        "schema",
        field("JSON schema", textarea("schema", values.get("schema"), schema)),
        checkbox(
          "Measure how sure the model is of each label",
          "confidence",
          values.has("confidence"),
        ),
      ),
    ),
    settingsFields(models, values, { unset: rowsMayNameModels && "The one that each row names" }),
    field(
      "Name of the batch",
      h("input", { name: "name", value: values.get("name"), placeholder: file.filename }),
    ),
    field(
      "Cache",
      h("input", { name: "cache", value: values.get("cache") }),
      "Name one, and the rows that it has answered before do not run again.",
    ),
  );

  function showWhatApplies() {
    for (const part of form.querySelectorAll("[data-for]")) {
      part.hidden = !part.dataset.for
        .split(" ")
        .some((name) => [use.value, answers.value].includes(name));
    }
  }

  form.querySelector(".pair").dataset.for = "prompt requests";
  form.addEventListener("input", showWhatApplies);
  showWhatApplies();
  return form;
}

/** What to check, or to create a batch from. It is null while there is no prompt. */
export function rowsBody(values, file, encoding) {
  const [use, text] = [values.get("use"), (name) => values.get(name) || null];
  const body = {
    input_file_id: file.id,
    encoding,
    model: text("model"),
    overrides: overridesIn(values),
  };
  if (use !== "requests") {
    if (!text("prompt")?.trim()) return null;
    Object.assign(body, {
      [use]: text("prompt"),
      id_column: text("id_column"),
      shorten: text("shorten"),
    });
  }
  if (use === "embed")
    return { ...body, overrides: overridesIn(new Map([["more", text("more")]])) };
  if (use === "prompt") body.system = text("system");
  if (text("answers") === "choices") {
    body.choices = values
      .get("choices")
      .split("\n")
      .map((line) => line.trim())
      .filter(Boolean);
    if (!body.choices.length) throw new FormError("Write the choices, one on each line.");
  }
  if (text("answers") === "schema") {
    body.schema = objectIn(values.get("schema"), "The schema");
    body.confidence = values.has("confidence");
  }
  return body;
}
