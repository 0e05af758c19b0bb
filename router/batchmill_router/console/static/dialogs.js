// Asking before something is done, and saying what was.

import { h, patch } from "./dom.js";
import { button, problemWith } from "./parts.js";

const TOAST_SECONDS = 6;

/** `act` takes the form's data. If it fails, the dialog stays and says why. */
export function ask({ title, body, verb, act, isLoss = false }) {
  const problem = h("div");
  const submit = h(isLoss ? "button.danger" : "button.primary", verb);
  const back = button("Go back", () => dialog.close(), { autofocus: isLoss });

  async function onsubmit(event) {
    event.preventDefault();
    submit.disabled = true;
    try {
      await act(new FormData(event.target));
      dialog.close();
    } catch (error) {
      if (dialog.open) patch(problem, problemWith(error));
      else toast(error.message, "bad");
    }
    submit.disabled = false;
  }

  const form = h("form", { onsubmit }, h("h2", title), body, problem, h(".actions", back, submit));
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() }, form);
  document.body.append(dialog);
  dialog.showModal();
}

/** One that is "bad" or "busy" stays until it is removed. */
export function toast(text, tone = "done") {
  const element = h(
    `.toast.${tone}`,
    h("span", text),
    button("Close", () => element.remove()),
  );
  document.getElementById("toasts").append(element);
  if (tone === "done") setTimeout(() => element.remove(), TOAST_SECONDS * 1000);
  return element;
}
