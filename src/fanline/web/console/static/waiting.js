// What waits for something other than a worker: keys, limits and timers.

import { h } from "./dom.js";
import { address, count, span } from "./format.js";
import { card, eventLink, keyLink, table, when } from "./parts.js";

const BLOCKER_STATES = {
  dead: "dead: replay or discard it",
  retrying: "to be retried",
  rewinding: "waiting for a rewind",
  limited: "waiting for a limit",
  waiting: "queued or running",
};
const LIMITS = {
  rate: "its rate",
  max_running: "its max_running",
  retry_after: "the wait that the other side asked for",
};

/** A card with a table, or nothing if there are no rows. `all` also counts those left out. */
export function listing(title, columns, rows, all = 0) {
  const note = all > rows.length && h("span.note", `the first ${rows.length} of ${count(all)}`);
  return rows.length > 0 && card(title, note, table(title, columns, rows));
}

export function heldKeys(keys, all) {
  const why = ({ blocker_state: state, letter, next_try_at }) =>
    state === "dead"
      ? h("a", { href: address("#/dead-letters", { letter }) }, BLOCKER_STATES.dead)
      : h("span", BLOCKER_STATES[state], next_try_at && [" at ", when(next_try_at)]);
  const rows = keys.map((each) => ({
    key: `${each.consumer} ${each.key}`,
    cells: [
      keyLink(each.key),
      each.consumer,
      count(each.events),
      span(each.seconds),
      eventLink(each.blocker),
      why(each),
    ],
  }));
  const columns = ["Key", "Consumer", "Events behind", "Held for", "By the event", "Which is"];
  return listing("Held keys", columns, rows, all);
}

export function limits(lines) {
  const rows = lines.map((each) => ({
    key: `${each.consumer} ${each.handler} ${each.per}`,
    cells: [
      each.handler,
      each.consumer,
      each.per || "all",
      count(each.waiting),
      h(
        "span",
        LIMITS[each.held_by] ?? "a worker",
        each.paused_until && [", until ", when(each.paused_until)],
      ),
      when(each.since),
    ],
  }));
  return listing("Limits", ["Handler", "Consumer", "For", "Waiting", "Held by", "Since"], rows);
}

export function timers(pending, all) {
  const rows = pending.map((each) => ({
    key: each.timer,
    cells: [each.timer, each.event_type, eventLink(each.event_id), when(each.due_at)],
  }));
  return listing("Timers", ["Timer", "Type", "Event", "Due"], rows, all);
}
