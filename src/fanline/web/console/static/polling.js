// Repeats a request for as long as a page is shown. A hidden tab asks for nothing.

import { ApiError, get } from "./api.js";

const PATIENCE_MS = 40_000;

/**
 * Calls `show({ data, error })` after each answer; `data` stays the last good one.
 * Returns a function that asks again at once.
 */
export function poll(load, seconds, signal, show) {
  let data, timer, running;

  async function refresh() {
    clearTimeout(timer);
    running?.abort();
    if (signal.aborted || (document.hidden && data)) return;
    const mine = (running = new AbortController());
    let error;
    try {
      data = await load(AbortSignal.any([signal, mine.signal, AbortSignal.timeout(PATIENCE_MS)]));
    } catch (failure) {
      if (failure.name !== "AbortError" && !(failure instanceof ApiError)) throw failure;
      error = failure;
    }
    if (signal.aborted || mine.signal.aborted) return;
    timer = setTimeout(refresh, seconds * 1000);
    show({ data, error });
  }

  document.addEventListener("visibilitychange", refresh, { signal });
  refresh();
  return refresh;
}

/** The pipeline's status, which the top bar and the pages share. */
export class StatusFeed extends EventTarget {
  latest = {};

  constructor(signal) {
    super();
    this.refresh = poll(
      (until) => get("status", {}, until),
      1,
      signal,
      (result) => {
        this.latest = result;
        this.dispatchEvent(new Event("change"));
      },
    );
  }

  watch(show, signal) {
    this.addEventListener("change", () => show(this.latest), { signal });
    show(this.latest);
  }
}
