// One event's way: where it stands with each consumer, and what happened when.

import { get } from "./api.js";
import { h, render } from "./dom.js";
import { address, moment, span } from "./format.js";
import { empty, facts, heading, polled, state } from "./parts.js";
import { poll } from "./polling.js";

const TONES = { done: "good", published: "good", waiting: "warn", failed: "warn", dead: "bad" };

export function tracePage(root, { query: { event_id }, signal }) {
  const field = h("input", {
    type: "search",
    value: event_id,
    required: true,
    maxlength: 128,
    spellcheck: "false",
  });
  const onsubmit = (event) => {
    event.preventDefault();
    location.hash = address("#/trace", { event_id: field.value.trim() });
  };
  const content = h(".stack");
  root.append(
    heading("Trace", "Follow one event from the outbox to each consumer."),
    h(
      "form.filters",
      { role: "search", onsubmit },
      h("label", "Event id", field),
      h("button.primary", "Trace"),
    ),
    content,
  );
  if (!event_id) {
    render(
      content,
      h(
        ".card",
        empty(
          "Which event?",
          "Its id is what ",
          h("code", "emit"),
          " returned. Each dead letter links here too.",
        ),
      ),
    );
    return field.focus();
  }
  const show = (result) =>
    render(
      content,
      result.error?.status === 404
        ? h(".card", empty("No such event", result.error.message))
        : polled(result, story),
    );
  show({});
  poll((until) => get("trace", { event_id }, until), 3, signal, show);
}

function story({ event_id, event_type, key, held_keys, consumers, steps }) {
  const standings = consumers.map(({ consumer, state: where, detail }) => {
    const letter = detail.match(/^letter (\d+)$/)?.[1];
    const more = letter ? h("a", { href: address("#/dead-letters", { letter }) }, detail) : detail;
    return h(
      "li",
      h("strong", consumer ?? "no consumer"),
      state(TONES[where] ?? "idle", where),
      h("span.note", more),
    );
  });
  const since = (at) => `+${span((new Date(at) - new Date(steps[0].at)) / 1000)}`;
  return h(
    ".trace",
    h(
      "section.card",
      { "aria-label": "Where it stands" },
      facts({ Event: h("span.mono", event_id), Type: event_type, Key: key }),
      held_keys.map((held) => heldKey(held, event_id)),
      h(
        "ul.standings",
        standings.length ? standings : h("li.note", "No consumer subscribes to it."),
      ),
    ),
    h(
      "ol.card.timeline",
      { "aria-label": "What happened" },
      steps.map(({ at, consumer, what, detail }, index) =>
        h(
          "li",
          { class: TONES[what] ?? "idle" },
          h("time.note", { datetime: at, title: moment(at) }, index ? since(at) : moment(at)),
          h("div", h("strong", what), consumer && ` · ${consumer}`, detail && h("p.note", detail)),
        ),
      ),
    ),
  );
}

function heldKey({ consumer, seconds, blocker, blocker_state }, event_id) {
  const link = h("a", { href: address("#/trace", { event_id: blocker }) }, blocker);
  return h(
    "p.notice",
    `${consumer} has held the key for ${span(seconds)}, behind `,
    blocker === event_id ? "this event" : link,
    `, which is ${blocker_state}.`,
  );
}
