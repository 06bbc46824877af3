// The events that the search box finds. A long search shows how far it is, and can be stopped.

import { ApiError, get } from "./api.js";
import { h, render } from "./dom.js";
import { erase } from "./erase.js";
import { address, compact, counted } from "./format.js";
import {
  button,
  card,
  empty,
  eventLink,
  failure,
  heading,
  keyLink,
  sentence,
  table,
  when,
} from "./parts.js";
import { go } from "./place.js";
import { inWords, readings, term } from "./query.js";

const PAGE = 50;
const EXAMPLES = {
  "order:7": "an id, a key or a type; `id:`, `key:` or `type:` says which",
  "customer.email=ada@example.com": "a field of the data",
  "type:order.paid since:2h until:03:15": "within a time",
};

export function eventsPage(root, { query: { q = "" }, signal, status }) {
  const content = h(".stack");
  root.append(
    heading("Events", "Found by id, key, type, field and time, for as long as they are kept."),
    content,
  );
  const events = new Map();
  let [candidates, page, running, error] = [[], {}, null, null];
  let bareId;

  /** Goes on until it has a page of events more. A reading that finds none gives way to the next. */
  async function search() {
    const [mine, enough] = [new AbortController(), events.size + PAGE];
    [running, error] = [mine, null];
    try {
      do {
        if (page.cursor === null) [candidates, page] = [candidates.slice(1), {}];
        draw();
        const wanted = { ...candidates[0], cursor: page.cursor, limit: enough - events.size };
        page = await get("events", wanted, AbortSignal.any([signal, mine.signal]));
        for (const each of page.events) events.set(`${each.stored_id} ${each.event_type}`, each);
      } while (events.size < enough && !isFinished());
      if (bareId && !events.size && (await hasTrace(bareId, signal))) return openTrace(bareId);
    } catch (cause) {
      if (cause instanceof ApiError) error = cause;
      else if (cause.name !== "AbortError") throw cause;
    }
    running = null;
    if (signal.aborted) return;
    const [only] = events.values();
    if (events.size === 1 && isFinished() && candidates[0].id === q.trim())
      openTrace(only.stored_id);
    else draw();
  }

  const isFinished = () => page.cursor === null && (events.size > 0 || candidates.length === 1);

  function draw() {
    const rows = [...events].map(([key, each]) => ({ key, cells: row(each) }));
    const how = running ? "Searching" : events.size % PAGE || !events.size ? "Stopped" : "";
    const far =
      page.total > 0 && ` at ${compact(page.searched)} of about ${compact(page.total)} rows`;
    const control = running
      ? button("Stop", () => running?.abort())
      : button(how ? "Go on" : "Show more", search);
    render(
      content,
      error && failure(error),
      error?.status !== 422 &&
        card(
          isFinished() && !rows.length ? "Nothing found" : inWords(candidates[0]),
          q.trim() &&
            (rows.length > 0 || isFinished()) &&
            h(".actions", erasing(candidates[0], rows.length > 0)),
          rows.length > 0 && table("Events", ["Event", "Type", "Key", "Occurred", "Is in"], rows),
          isFinished() &&
            !rows.length &&
            empty(
              "No event matches",
              "For a value in an event's data, name its field, as in ",
              h("code", "order_id=7"),
              " or, if it is nested, ",
              h("code", "order.id=7"),
              ".",
            ),
          h(
            "footer.top",
            h(
              "p.note",
              { role: "status" },
              counted(rows.length, "event"),
              !isFinished() && [" so far. ", how, how && far],
            ),
            running &&
              h("progress.searching", {
                value: page.searched / page.total || 0,
                "aria-label": "Progress",
              }),
            !isFinished() && control,
          ),
        ),
      !rows.length || !q ? help() : null,
    );
  }

  try {
    const types = status.latest.data?.consumers?.flatMap((each) => each.event_types) ?? [];
    candidates = readings(q, types);
    bareId = candidates.find(({ id }) => id && [id, term("id", id)].includes(q.trim()))?.id;
  } catch (cause) {
    return render(content, failure(cause), help());
  }
  search();
}

const openTrace = (event_id) => go(address("#/trace", { event_id }), { replace: true });

/** An event that was erased, or published straight to the broker, is in no list but has a trace. */
async function hasTrace(event_id, signal) {
  try {
    return Boolean(await get("trace", { event_id }, signal));
  } catch (cause) {
    if ([404, 422].includes(cause.status)) return false;
    throw cause;
  }
}

/** When the events have gone, a value may be left in errors, and an erasure unfinished. */
const erasing = (filters, hasEvents) =>
  (hasEvents || filters.key || filters.where.length > 0) &&
  button("Erase…", () => erase(filters));

const row = ({ event_id, stored_id, event_type, source, key, occurred_at, found_in }) => [
  h(".wide", eventLink(stored_id, event_id)),
  h("span", event_type, source && h("p.note", `from ${source}`)),
  key ? keyLink(key) : "–",
  when(occurred_at),
  { outbox: "the outbox", log: "the log", held: "a held line" }[found_in] ?? `a ${found_in}`,
];

const help = () =>
  h(
    "dl.help",
    Object.entries(EXAMPLES).map(([example, meaning]) =>
      h("div", h("dt", h("code", example)), h("dd", sentence(meaning))),
    ),
  );
