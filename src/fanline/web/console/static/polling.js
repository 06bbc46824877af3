// Repeats a request for as long as a page is shown. A hidden tab asks for nothing.

import { ApiError, get } from "./api.js";

const PATIENCE_MS = 40_000;
const STATUS_PATIENCE_MS = 8000; // The server answers within 5 s, whatever PostgreSQL does.
const LIVE_MS = 5000;

/**
 * Calls `show({ data, at, error })` after each answer; `data` stays the last good one, from `at`.
 * Returns a function that asks again at once.
 */
export function poll(load, seconds, signal, show, patience = PATIENCE_MS) {
  let data, at, timer, running;

  async function refresh() {
    clearTimeout(timer);
    running?.abort();
    if (signal.aborted || (document.hidden && data)) return;
    const mine = (running = new AbortController());
    let error;
    try {
      data = await load(AbortSignal.any([signal, mine.signal, AbortSignal.timeout(patience)]));
      at = Date.now();
    } catch (failure) {
      if (failure.name !== "AbortError" && !(failure instanceof ApiError)) throw failure;
      error = failure;
    }
    if (signal.aborted || mine.signal.aborted) return;
    timer = setTimeout(refresh, seconds * 1000);
    show({ data, at, error });
  }

  document.addEventListener("visibilitychange", refresh, { signal });
  refresh();
  return refresh;
}

/** The pipeline's status, which the top bar and the pages share. */
export class StatusFeed extends EventTarget {
  #answer = {};

  constructor(signal) {
    super();
    const tell = () => this.dispatchEvent(new Event("change"));
    const load = (until) => get("status", {}, until);
    const receive = (answer) => {
      this.#answer = answer;
      tell();
    };
    this.refresh = poll(load, 1, signal, receive, STATUS_PATIENCE_MS);
    // Figures grow old with no answer to say so: a request hangs, or the tab was hidden.
    const age = () => document.hidden || this.latest.isLive || tell();
    const timer = setInterval(age, 500);
    document.addEventListener("visibilitychange", age, { signal });
    signal.addEventListener("abort", () => clearInterval(timer));
  }

  /** `knownAt` is when the figures were read, by this browser's clock. */
  get latest() {
    const { data, at, error } = this.#answer;
    const knownAt = data?.consumers ? at - data.age_seconds * 1000 : null;
    const isLive = !error && !data?.stale && Date.now() - knownAt < LIVE_MS;
    return { data, error, knownAt, isLive };
  }

  watch(show, signal) {
    this.addEventListener("change", () => show(this.latest), { signal });
    show(this.latest);
  }
}
