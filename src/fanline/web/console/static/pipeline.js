// The first page: what needs attention, the totals, the drawing and the last hour.

import { get } from "./api.js";
import { h, render, svg } from "./dom.js";
import { drawing } from "./drawing.js";
import { address, count, counted, rate, span, sum } from "./format.js";
import { failure, loading, sentence, table } from "./parts.js";
import { Plot } from "./plot.js";
import { poll } from "./polling.js";
import { connect } from "./wires.js";

const STUCK_SECONDS = 10;
const BEHIND_SECONDS = 60;
const BLOCKER_STATES = {
  dead: "dead: replay or discard it",
  retrying: "to be retried",
  rewinding: "waiting for a rewind",
  limited: "waiting for a limit",
  waiting: "queued or running",
};
const SHEDDING_LEVELS = [1, 2, 3];

export function pipelinePage(root, { signal, status }) {
  const [trouble, summary, nodes] = [h(".failure"), h(".summary"), h(".nodes")];
  const held = h(".held");
  const wires = svg("svg.wires", { "aria-hidden": "true" });
  const plots = [
    new Plot("Done per second", "done", signal),
    new Plot("Backlog", "backlog", signal),
  ];
  const body = h(
    ".stack",
    h("section.flow", { "aria-label": "The way of an event" }, wires, nodes),
    held,
    h(
      ".plots",
      plots.map((plot) => plot.element),
    ),
  );
  root.append(trouble, summary, body);

  const resizing = new ResizeObserver(() => connect(wires, nodes));
  resizing.observe(nodes);
  signal.addEventListener("abort", () => resizing.disconnect());

  status.watch(({ data, error }) => {
    render(trouble, error && failure(error));
    body.hidden = !data;
    for (const part of [summary, body]) part.classList.toggle("stale", Boolean(error));
    if (!data) return render(summary, !error && loading());
    render(summary, headline(data), totals(data));
    render(nodes, drawing(data, status.refresh));
    const keys = data.consumers.flatMap((each) => each.held_keys);
    held.hidden = !keys.length;
    render(
      held,
      heldKeys(
        keys,
        sum(data.consumers, (each) => each.keys_held),
      ),
    );
    connect(wires, nodes);
  }, signal);
  poll(
    (until) => get("history", {}, until),
    5,
    signal,
    (result) => plots.forEach((plot) => plot.show(result)),
  );
}

function headline(status) {
  const found = concerns(status);
  const title =
    found.length === 1 ? "1 thing needs attention" : `${found.length} things need attention`;
  return h(
    ".heading",
    h("h1", found.length ? title : "All is well"),
    found.length
      ? h(
          "ul.concerns",
          found.map(([tone, ...text]) => h("li.state", { class: tone }, h("span", text))),
        )
      : h("p", "Every consumer is running, and there are no dead letters."),
  );
}

function concerns({ broker_error, outbox, consumers, queues, dead_letters, shedding_level }) {
  const letters = h("a", { href: "#/dead-letters" }, counted(dead_letters, "dead letter"));
  const missing = queues.filter((queue) => queue.missing).length;
  return [
    broker_error && ["bad", sentence(broker_error)],
    missing && [
      "bad",
      sentence(`${counted(missing, "queue")} missing: run \`fanline topology declare\``),
    ],
    outbox.age_seconds > STUCK_SECONDS && [
      "bad",
      `The outbox is ${span(outbox.age_seconds)} behind`,
    ],
    !consumers.length && ["warn", "There are no consumers"],
    dead_letters && ["bad", letters, " to look at"],
    ...consumers.flatMap(({ name, breaker, state, workers, backlog_age_seconds: age }) => [
      breaker !== "closed" && ["bad", `The breaker of ${name} is ${breaker}`],
      state === "paused" && ["warn", `${name} is paused`],
      !workers.length && ["warn", `${name} has no worker`],
      age > BEHIND_SECONDS && ["warn", `${name} is ${span(age)} behind`],
    ]),
    ...consumers.map(
      ({ name, held_keys: [first] }) =>
        first?.seconds > BEHIND_SECONDS && [
          "warn",
          `${name} has held the key ${first.key} for ${span(first.seconds)}`,
        ],
    ),
    shedding_level && ["warn", `Shedding at level ${shedding_level}`],
  ].filter(Boolean);
}

function heldKeys(keys, all) {
  const rows = keys.map((each) => ({
    key: `${each.consumer} ${each.key}`,
    cells: [
      each.key,
      each.consumer,
      count(each.events),
      span(each.seconds),
      h("a", { href: address("#/trace", { event_id: each.blocker }) }, each.blocker),
      BLOCKER_STATES[each.blocker_state],
    ],
  }));
  const columns = ["Key", "Consumer", "Events behind", "Held for", "By the event", "Which is"];
  const title = all > keys.length ? `Held keys: the oldest of ${count(all)}` : "Held keys";
  return h("section.card", h(".title", h("h2", title)), table("Held keys", columns, rows));
}

function totals({ consumers, broker_error, shedding_level, shedding_effect, monitored }) {
  const total = (pick) => (broker_error ? null : sum(consumers, pick));
  const rated = (pick) => (consumers.some((each) => each.rates) ? total(pick) : null);
  const oldest = Math.max(0, ...consumers.map((each) => each.backlog_age_seconds ?? 0));
  const retrying = total((each) => sum(each.queues.retries, (queue) => queue.ready));
  const steps = SHEDDING_LEVELS.map((level) => h("i", { class: level <= shedding_level && "on" }));
  return h(
    "dl.totals.card",
    tile(
      "Done per second",
      rate(rated((each) => each.rates?.done)),
      `${count(sum(consumers, (each) => each.outcomes.done))} in all`,
    ),
    tile(
      "Backlog",
      count(total((each) => each.backlog)),
      oldest ? `the oldest for ${span(oldest)}` : "ready in the lanes",
    ),
    tile(
      "In retry queues",
      count(retrying),
      `${rate(rated((each) => each.rates?.failed))} failures per second`,
    ),
    tile(
      "Shedding",
      [`Level ${shedding_level}`, h("span.steps", steps)],
      monitored ? shedding_effect : "no monitor is running",
    ),
  );
}

const tile = (name, figure, note) =>
  h("div", h("dt", name), h("dd.figure", figure), h("dd.note", note));
