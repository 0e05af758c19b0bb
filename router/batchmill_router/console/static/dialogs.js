// Asking before something is done, and saying what was.

import { h, holdFocus, patch } from "./dom.js";
import { button, problemWith } from "./parts.js";

const TOAST_SECONDS = 6;

/** `act` takes the form's data. If it fails, the dialog stays and says why. Gives the dialog. */
export function ask({ title, body, verb, act, isLoss = false }) {
  const [problem, focusOpener] = [h("div"), holdFocus()];
  const submit = h(isLoss ? "button.danger" : "button.primary", verb);
  const back = button("Go back", () => dialog.close(), { autofocus: isLoss });

  async function onsubmit(event) {
    event.preventDefault();
    const restoreFocus = holdFocus();
    submit.disabled = true;
    try {
      await act(new FormData(event.target));
      dialog.close();
    } catch (error) {
      if (dialog.open) patch(problem, problemWith(error));
      else toast(error.message, "bad");
    }
    submit.disabled = false;
    if (dialog.open) restoreFocus();
  }

  function onclose() {
    dialog.remove();
    focusOpener();
  }

  const form = h("form", { onsubmit }, h("h2", title), body, problem, h(".actions", back, submit));
  const dialog = h("dialog", { "aria-label": title, onclose }, form);
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/** One that is "bad" stays until it is closed. */
export function toast(text, tone = "done") {
  const element = h(
    `.toast.${tone}`,
    h("span", text),
    button("Close", () => element.remove()),
  );
  document.getElementById("toasts").append(element);
  if (tone === "done") setTimeout(() => element.remove(), TOAST_SECONDS * 1000);
}
