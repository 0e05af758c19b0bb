// A part of the page that loads its data, says so, shows a failure, and keeps itself fresh.

import { ApiError } from "./api.js";
import { h, latest, patch } from "./dom.js";
import { button, empty, loading, notice } from "./parts.js";

export const POLL_SECONDS = 3;
export const IDLE_POLL_SECONDS = 20;

/**
 * `load` takes a signal, and a function to show a first part with. `draw` takes what it gave, and
 * `every` says from the same in how many seconds to load again, if ever. Nothing is asked for while
 * the tab is hidden.
 */
export function live({ signal, load, draw, every = () => null, waiting }) {
  const element = h(".live");
  const nextAttempt = latest(signal);
  let timer = null;
  let shown = null; // holds the value that was last drawn
  let isDue = false;
  const isBusy = () => element.hasAttribute("aria-busy");

  async function refresh() {
    clearTimeout(timer);
    const its = nextAttempt();
    if (its.aborted) return;
    let seconds;
    try {
      const value = await load(its, (part) => isBusy() && patch(element, draw(part)));
      if (its.aborted) return;
      patch(element, draw(value));
      [shown, seconds] = [{ value }, every(value)];
    } catch (error) {
      if (its.aborted) return;
      if (!(error instanceof ApiError)) reportError(error);
      if (!error.mayPass || isBusy()) shown = null;
      patch(element, shown ? [outdated(error), draw(shown.value)] : failure(error, restart));
      seconds = error.mayPass ? 2 * POLL_SECONDS : null;
    }
    element.removeAttribute("aria-busy");
    if (seconds) timer = setTimeout(whenSeen, seconds * 1000);
  }

  function whenSeen() {
    isDue = document.hidden;
    if (!isDue) refresh();
  }

  /** For other data than is shown. That stays, dimmed, so the page does not jump. */
  function restart() {
    if (!shown) patch(element, loading(waiting));
    element.setAttribute("aria-busy", "true");
    return refresh();
  }

  document.addEventListener("visibilitychange", () => isDue && whenSeen(), { signal });
  const redraw = () => shown && patch(element, draw(shown.value));
  return { element, refresh, restart, redraw, first: restart() };
}

const outdated = (error) => h(".outage", notice("warn", "This may be out of date", error.message));

function failure(error, again) {
  if (error.status === 404) return empty("Not found", error.message);
  const title = error.status === 403 ? "Not allowed" : "That did not work";
  return notice("bad", title, error.message, error.mayPass && button("Try again", again));
}
