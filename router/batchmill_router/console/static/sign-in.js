// What every address shows while nobody is signed in.

import { storeKey, tryKey } from "./api.js";
import { h, patch } from "./dom.js";
import { checkbox, field, heading, notice } from "./parts.js";

export function signInView(why, onSignedIn) {
  const problem = h("div", why && notice("warn", "You have been signed out", why));
  const key = h("input", {
    type: "password",
    name: "key",
    autocomplete: "current-password",
    required: true,
    autofocus: true,
  });

  async function onsubmit(event) {
    event.preventDefault();
    const secret = key.value.trim();
    try {
      if (!/^[ -~]+$/.test(secret)) throw new Error("A key has only ASCII characters.");
      await tryKey(secret);
      storeKey(secret, event.target.elements.stay.checked);
      onSignedIn();
    } catch (error) {
      patch(problem, notice("bad", "You could not be signed in", error.message));
    }
  }

  const form = h(
    "form.card.sign-in",
    { onsubmit },
    heading("Sign in"),
    field("API key", key, "Whoever runs this service can give you one."),
    checkbox("Stay signed in on this browser", "stay"),
    problem,
    h("button.primary", "Sign in"),
  );
  return { nodes: [form] };
}
