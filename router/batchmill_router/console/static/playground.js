// One question, and its answer as it is written.

import { here, remember } from "./address.js";
import { get, stream } from "./api.js";
import { debounced, h, latest, patch } from "./dom.js";
import { counted } from "./format.js";
import { live } from "./live.js";
import { answer } from "./messages.js";
import { button, card, empty, field, heading, loading, problemWith, textarea } from "./parts.js";
import { overridesIn, settingsFields, systemField } from "./settings.js";
import { facetName } from "./words.js";

export function playgroundView({ signal }) {
  const page = live({
    signal,
    load: (its) => get("/models", {}, its),
    draw: ({ data }) => (data.length ? playground(data, signal) : empty("No service has a model")),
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
    const choice = { content: "", reasoning: "", tool_calls: [], flags: [] };
    const show = (last) => choice === shown && patch(output, answer(choice), last);
    [shown, stop.hidden] = [choice, false];
    try {
      const chunks = stream("/chat/completions", requestIn(new FormData(form)), nextAnswer());
      show(loading("Waiting for the model…"));
      let usage;
      for await (const chunk of chunks) {
        for (const each of chunk.choices.filter(({ index }) => index === 0)) take(choice, each);
        usage = chunk.usage ?? usage;
        show(loading("Writing…"));
      }
      const tokens = `${counted(usage.prompt_tokens, "token")} read, ${usage.completion_tokens} written`;
      show(note(`${facetName(`finish:${choice.finish_reason}`)} · ${tokens}`));
    } catch (error) {
      show(error.name === "AbortError" ? note("Stopped") : problemWith(error));
    }
    if (choice === shown) stop.hidden = true;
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

function take(choice, { delta, ...rest }) {
  choice.content += delta.content ?? "";
  choice.reasoning += delta.reasoning ?? "";
  choice.tool_calls.push(...(delta.tool_calls ?? []));
  if (rest.finish_reason) Object.assign(choice, rest);
}
