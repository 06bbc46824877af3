// The address holds all of a page's state, so that a link can be shared and Back works.

import { address } from "./format.js";

let guard = null;
let current = location.href;

export function here() {
  const [, path, query] = location.hash.match(/^([^?]*)(.*)$/);
  return { path: path || "#/", query: Object.fromEntries(new URLSearchParams(query)) };
}

/** The address of this page with some parameters changed. Null removes one. */
export const hereWith = (changes) => address(here().path, { ...here().query, ...changes });

/** Fires "move" when the address has changed, and "leave" before that if the reader changed it. */
export const moves = new EventTarget();

/** With `replace`, Back skips the step. */
export function go(target, { replace = false } = {}) {
  const same = new URL(target, location.href).href === location.href;
  history[replace || same ? "replaceState" : "pushState"](null, "", target);
  arrive();
}

/** Until `signal` aborts, the reader leaves this address only if `mayLeave` resolves to true. */
export function guardPlace(hasWork, mayLeave, signal) {
  const mine = (guard = { hasWork, mayLeave });
  signal.addEventListener("abort", () => guard === mine && (guard = null));
  addEventListener("beforeunload", (event) => hasWork() && event.preventDefault(), { signal });
}

function arrive() {
  current = location.href;
  moves.dispatchEvent(new Event("move"));
}

addEventListener("hashchange", async () => {
  if (!guard?.hasWork()) {
    moves.dispatchEvent(new Event("leave"));
    return arrive();
  }
  // The browser has moved already. This step comes back, and going back from it moves again.
  history.pushState(null, "", current);
  if (await guard.mayLeave()) {
    guard = null;
    history.back();
  }
});
