// What is retrying, parked and held before anything has died, and what else waits.

import { call, get } from "./api.js";
import { askAfter } from "./dialogs.js";
import { h, render } from "./dom.js";
import { count, counted } from "./format.js";
import { button, card, empty, eventLink, heading, polled, state, tally, when } from "./parts.js";
import { hereWith } from "./place.js";
import { poll } from "./polling.js";
import { skips, watch } from "./progress.js";
import { services } from "./services.js";
import { heldKeys, limits, timers } from "./waiting.js";

const STATES = {
  retrying: ["bad", "Retrying", "each try spends an attempt"],
  parked: ["warn", "Parked", "they wait out an outage"],
  held: ["idle", "Held", "for their key or a limit"],
};
const ACTIONS = {
  "Retry now": {
    path: "failing/retry",
    question: (events) => `Retry ${events} now?`,
    consequence: "Each goes on with the attempt that it was waiting for.",
    ending: (events) => [`Sent ${events} to be tried now`, "Those that fail again come back here."],
  },
  "Give up": {
    path: "failing/give-up",
    tone: "danger",
    question: (events) => `Give up on ${events}?`,
    consequence: "Each becomes a dead letter, and holds its key until it is replayed or discarded.",
    ending: (events) => [`Gave up on ${events}`, "They are among the dead letters now."],
  },
};

export function failingPage(root, { query: { consumer }, signal, status }) {
  const [content, others] = [h(".stack"), h(".stack")];
  const only = consumer && [
    `Only ${consumer}. `,
    h("a", { href: hereWith({ consumer: null }) }, "Show all consumers"),
  ];
  root.append(
    heading("Failing now", only || "What is retrying, parked and held, before anything has died."),
    content,
    others,
  );
  const show = (result) => render(content, polled(result, overview));
  const refresh = poll((until) => get("failing", { consumer }, until), 3, signal, show);
  show({});
  status.watch(({ data }) => render(others, data && services(data, { onlyWaiting: true })), signal);

  function overview(now) {
    const total = ([name, [, title, note]]) =>
      h("div", h("dt", title), h("dd.figure", count(now.totals[name])), h("dd.note", note));
    return [
      h("dl.totals.three.card", Object.entries(STATES).map(total)),
      now.lanes.map(({ remark }) => h("p.notice.warn", remark)),
      now.groups.length
        ? card(
            "Causes",
            now.more_groups > 0 && h("span.note", `and ${count(now.more_groups)} smaller ones`),
            h(
              "ul.causes",
              now.groups.map((each) => cause(each, now.as_of)),
            ),
          )
        : h(".card", empty("Nothing is failing", "No event is retrying, parked or held.")),
      heldKeys(now.keys, now.keys_held),
      limits(now.limits),
      timers(now.timers, now.timers_pending),
    ];
  }

  function cause(group, as_of) {
    const verb = (name) =>
      button(name, () => act(name, group, as_of).then(refresh).then(status.refresh), {
        class: "small",
        "data-key": name,
      });
    const [tone] = STATES[group.state];
    return h(
      "li",
      { "data-key": group.group, class: tone },
      h("b.figure", count(group.count)),
      h(
        "div",
        h("p.clamped", group.label),
        h(
          "p.note",
          state(tone, group.state),
          ` · ${group.consumer} · since `,
          when(group.since),
          group.next_try_at && [" · next try ", when(group.next_try_at)],
        ),
        h(
          "p.note.examples",
          "such as ",
          group.example_ids.slice(0, 2).map((id) => eventLink(id)),
        ),
      ),
      h(".actions", group.can_retry && verb("Retry now"), verb("Give up")),
    );
  }
}

const released = ({ released: others }) =>
  others > 0 &&
  h(
    "p.notice.warn",
    `Ending a Retry-After releases up to ${counted(others, "other held event")} too.`,
  );

const paused = ({ paused: names }) =>
  names.map((name) => h("p.notice.warn", `${name} is paused, so nothing runs until it is resumed.`));

/** `as_of` leaves alone what has joined the cause since the page counted it. */
async function act(verb, { group, consumer, label }, as_of) {
  const { path, tone, question, consequence, ending } = ACTIONS[verb];
  const query = { group, as_of };
  async function look(signal) {
    const plan = await call("POST", path, { query: { ...query, dry_run: true }, signal });
    const what = [h("span.clamped", label), h("span.note", consumer)];
    return {
      question: question(counted(plan.changed, "event")),
      touched: [
        tally([[plan.changed, what]]),
        released(plan),
        paused(plan),
        skips(plan, "event", "It will skip"),
      ],
      consequence: plan.matched ? consequence : "They have all moved on meanwhile.",
      nothing: !plan.changed,
    };
  }
  if (!(await askAfter("Counting the events", look, { verb, tone }))) return;
  await watch(verb, path, query, (so, outcome) => {
    if (outcome !== "finished")
      return { title: outcome === "cancelled" ? "Cancelled" : verb, share: so.done / so.total };
    const [title, next] = so.changed
      ? ending(counted(so.changed, "event"))
      : ["Nothing was changed"];
    const lines = [next && h("p", next), paused(so), skips(so, "event")];
    return { title, tone: "idle", share: 1, lines };
  });
}
