// One question, and its answer as it is written.

import { here, remember } from "./address.js";
import { get, stream } from "./api.js";
import { debounced, h, holdFocus, latest, patch } from "./dom.js";
import { counted } from "./format.js";
import { live } from "./live.js";
import { answer, turn } from "./messages.js";
import { button, card, empty, field, heading, loading, problemWith, textarea } from "./parts.js";
import { overridesIn, settingsFields, systemField } from "./settings.js";
import { facetName } from "./words.js";

const writesText = ({ task }) => task !== "pooling";

export function playgroundView({ signal }) {
  const page = live({
    signal,
    load: async (its) => (await get("/tasks", {}, its)).data.filter(writesText),
    draw: (models) =>
      models.length ? playground(models, signal) : empty("No model here writes text"),
  });
  return { nodes: [heading("Playground"), page.element] };
}

function playground(models, signal) {
  const { query } = here();
  const output = h(".stack", h("p.quiet", "The answer appears here as it is written."));
  const nextAnswer = latest(signal);
  const stop = button("Stop", nextAnswer, { hidden: true });
  const note = (text) => h("small", { role: "status" }, text);
  let shown = null;

  async function onsubmit(event) {
    event.preventDefault();
    const choices = [];
    const show = (last) => choices === shown && patch(output, answers(choices), last);
    [shown, stop.hidden] = [choices, false];
    try {
      const chunks = stream("/chat/completions", requestIn(new FormData(form)), nextAnswer());
      show(loading("Waiting for the model…"));
      let usage;
      for await (const chunk of chunks) {
        for (const each of chunk.choices) take(choices, each);
        usage = chunk.usage ?? usage;
        show(loading("Writing…"));
      }
      const tokens = `${counted(usage.prompt_tokens, "token")} read, ${usage.completion_tokens} written`;
      const endings = new Set(choices.map((each) => facetName(`finish:${each.finish_reason}`)));
      show(note([...endings, tokens].join(" · ")));
    } catch (error) {
      show(error.name === "AbortError" ? note("Stopped") : problemWith(error));
    }
    const restoreFocus = holdFocus();
    if (choices === shown) stop.hidden = true;
    restoreFocus();
  }

  function onkeydown(event) {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  }

  const oninput = debounced(() => remember(Object.fromEntries(new FormData(form))), signal);
  const form = h(
    "form.card",
    { onsubmit, onkeydown, oninput },
    field("Message", textarea("message", query.get("message"), { rows: 6, required: true })),
    systemField(query),
    settingsFields(models, query),
    h(".actions", h("button.primary", "Send"), stop, h("small", "Ctrl+Enter sends too.")),
  );
  return h(".sides", form, card("Answer", output));
}

function requestIn(values) {
  const system = values.get("system") ? [{ role: "system", content: values.get("system") }] : [];
  return {
    ...overridesIn(values),
    model: values.get("model"),
    messages: [...system, { role: "user", content: values.get("message") }],
    stream: true,
    stream_options: { include_usage: true },
  };
}

const answers = (choices) =>
  choices.map((each, at) =>
    choices.length > 1 ? turn(`Answer ${at + 1}`, answer(each)) : answer(each),
  );

function take(choices, { index, delta, ...rest }) {
  choices[index] ??= { content: "", reasoning: "", tool_calls: [], flags: [] };
  const choice = choices[index];
  choice.content += delta.content ?? "";
  choice.reasoning += delta.reasoning ?? "";
  choice.tool_calls.push(...(delta.tool_calls ?? []));
  if (rest.finish_reason) Object.assign(choice, rest);
}
