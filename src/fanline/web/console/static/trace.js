// One event's way, or that of each of a key's events: where it stands, and what happened when.

import { get } from "./api.js";
import { h, render } from "./dom.js";
import { erase } from "./erase.js";
import { address, count, counted, relative, span, stamp } from "./format.js";
import {
  button,
  card,
  empty,
  eventLink,
  facts,
  heading,
  keyLink,
  polled,
  sentence,
  state,
  when,
} from "./parts.js";
import { go } from "./place.js";
import { poll } from "./polling.js";
import { term } from "./query.js";

const TONES = {
  ...Object.fromEntries(["done", "published", "stored"].map((what) => [what, "good"])),
  ...Object.fromEntries(
    ["waiting", "failed", "parked", "held", "lost"].map((what) => [what, "warn"]),
  ),
  dead: "bad",
};
const toneOf = (what) => TONES[what] ?? "idle";

export function tracePage(root, { query: { event_id, key }, signal }) {
  if (!event_id && !key) return go("#/events", { replace: true });
  const content = h(".stack");
  const [path, query, draw, lead] = event_id
    ? ["trace", { event_id }, eventStory, "One event, from the outbox to each consumer."]
    : ["trace/key", { key }, keyStory, "A key's events, in their order."];
  root.append(heading("Trace", lead), content);
  const show = (result) =>
    render(
      content,
      result.error?.status === 404
        ? h(".card", empty("No such event", sentence(result.error.message)))
        : polled(result, draw),
    );
  show({});
  poll((until) => get(path, query, until), 3, signal, show);
}

function eventStory(event) {
  const { event_id, stored_id, event_type, key, source, caused_by, caused, namesakes } = event;
  const erasing = () => erase({ id: stored_id });
  return h(
    ".trace",
    h(
      ".stack",
      card(
        event_type ?? "Event",
        !event.erased_at && button("Erase…", erasing, { class: "small" }),
        facts({
          Event: h("span.mono", event_id),
          Key: key && keyLink(key),
          From: source,
          Erased: event.erased_at && when(event.erased_at),
        }),
        h("ul.standings", standings(event)),
      ),
      event.held_keys.map((held) => heldKey(held, stored_id)),
      related("Caused by", caused_by ? [caused_by] : []),
      related(
        "It caused",
        caused,
        event.caused_more && h("span.note", `the first ${count(caused.length)}`),
      ),
      namesakes.length > 0 &&
        card(
          "Others with this id",
          null,
          h(
            "ul.standings",
            namesakes.map((id) => h("li", eventLink(id))),
          ),
        ),
    ),
    h(".card", timeline(event)),
  );
}

function keyStory({ key, events, has_earlier, held_keys }) {
  const all = h("a", { href: address("#/events", { q: term("key", key) }) }, "List them all");
  const item = (event, index) =>
    h(
      "details.event",
      {
        "data-key": event.stored_id,
        open: index === events.length - 1 || event.consumers.some((each) => each.state !== "done"),
      },
      h(
        "summary",
        h("strong", event.event_type),
        " ",
        h("span.note", when(event.steps[0]?.at)),
        " ",
        event.consumers.map(({ consumer, state: where }) =>
          state(toneOf(where), `${consumer ?? "no consumer"}: ${where}`),
        ),
      ),
      h("p", eventLink(event.stored_id, event.event_id), event.source && ` from ${event.source}`),
      timeline(event),
    );
  return [
    held_keys.map((held) => heldKey(held)),
    card(
      `${has_earlier ? "The latest " : ""}${counted(events.length, "event")} of ${key}`,
      h(
        ".actions",
        has_earlier && all,
        button("Erase…", () => erase({ key }), { class: "small" }),
      ),
      events.map(item),
    ),
  ];
}

function standings({ consumers }) {
  const item = ({ consumer, state: where, detail }) =>
    h(
      "li",
      h("strong", consumer ?? "no consumer"),
      state(toneOf(where), where),
      h("span.note", linked(detail, ["dead", "discarded"].includes(where))),
    );
  return consumers.length
    ? consumers.map(item)
    : h("li.note", "No consumer here subscribes to it.");
}

function timeline({ steps }) {
  const since = (at) => `+${span((new Date(at) - new Date(steps[0].at)) / 1000)}`;
  const item = ({ at, consumer, what, detail }, index) =>
    h(
      "li",
      { class: toneOf(what) },
      h(
        "p.at",
        h("time", { datetime: at }, stamp(at)),
        " ",
        h("span.note", index ? since(at) : relative(at)),
      ),
      h(
        "div",
        h("strong", what),
        consumer && ` · ${consumer}`,
        detail && h("p.note", linked(detail, what === "dead")),
      ),
    );
  return h("ol.timeline", { "aria-label": "What happened" }, steps.map(item));
}

/** The server's words, with its times in the browser's zone and a letter's number as a link. */
function linked(detail, mayNameLetter) {
  const text = detail.replace(
    /(next try|last) at ([\d-]{10}) ([\d:]{8}Z)/g,
    (_, which, day, time) => `${which} at ${stamp(`${day}T${time}`)}`,
  );
  const [, before, letter, after] =
    (mayNameLetter && text.match(/^(\S+: )?letter (\d+)(.*)/s)) || [];
  const href = address("#/dead-letters", { letter });
  return letter ? [before, h("a", { href }, `letter ${letter}`), after] : text;
}

function related(title, events, beside) {
  const item = ({ event_id, stored_id, event_type, occurred_at, source, among }) =>
    h(
      "li",
      event_type
        ? h("a", { href: address("#/trace", { event_id: stored_id }) }, event_type)
        : h("span.mono", event_id),
      occurred_at && h("time", stamp(occurred_at)),
      h(
        "span.note",
        [
          source && `From ${source}.`,
          !event_type && (source ? "Trace it there." : "It is not kept any more."),
          among > 1 && `The cause is one of ${count(among)} events of one batch.`,
        ]
          .filter(Boolean)
          .join(" "),
      ),
    );
  return events.length > 0 && card(title, beside, h("ul.standings", events.map(item)));
}

function heldKey({ consumer, seconds, blocker, blocker_state }, event_id) {
  return h(
    "p.notice.warn",
    `${consumer} has held the key for ${span(seconds)}, behind `,
    blocker === event_id ? "this event" : eventLink(blocker),
    `, which is ${blocker_state}.`,
  );
}
