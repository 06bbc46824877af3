// The boxes of the pipeline's drawing. `data-node`, `data-in` and `data-out` tell wires.js what to join.

import { call } from "./api.js";
import { ask, report } from "./dialogs.js";
import { h, svg } from "./dom.js";
import { address, compact, count, counted, rate, span, sum } from "./format.js";
import { button, empty, state } from "./parts.js";

const BREAKER_TONES = { closed: "good", "half-open": "warn", open: "bad" };

export function drawing(status, refresh) {
  const { outbox, consumers } = status;
  const moving = consumers.some(isReceiving);
  // The two queues for dead letters come last.
  const dead = status.queues.slice(-2).filter((queue) => queue.ready);
  return [
    h(
      ".node.card",
      { "data-node": "outbox", "data-out": moving && "moving" },
      h("h2", "Outbox"),
      h("p.figure", outbox.estimated && "≈", compact(outbox.due), h("small", " due")),
      outbox.age_seconds >= 1 && h("p.note", `oldest ${span(outbox.age_seconds)}`),
      h("p.note", `${compact(outbox.deferred)} deferred`),
    ),
    h(".node.exchange", { "data-node": "exchange" }, h("h2", "Routing"), h("p.note", "by type")),
    h(
      ".consumers",
      consumers.map((each, index) => consumer(each, index, status, refresh)),
      !consumers.length &&
        h(".card", empty("No consumers yet", "Run ", h("code", "fanline topology declare"), ".")),
    ),
    h(
      "a.node.card",
      { "data-node": "dead", href: "#/dead-letters", class: status.dead_letters > 0 && "alarm" },
      h("h2", "Dead letters"),
      h("p.figure", compact(status.dead_letters), h("small", " open")),
      dead.map((queue) => h("p.note", `${compact(queue.ready)} in ${queue.name}`)),
    ),
  ];
}

const isReceiving = ({ rates }) =>
  Boolean(rates && (rates.done || rates.failed || rates.growth > 0));

function consumer(each, index, status, refresh) {
  const { name, queues, rates, dead_letters } = each;
  const wiring = {
    "data-in": isReceiving(each) && "moving",
    "data-out": dead_letters > 0 && "alarm",
  };
  const troubles = (status.concerns ?? []).filter(
    ({ kind, consumer: whose }) => whose === name && ["failing", "parked"].includes(kind),
  );
  // A closed breaker is no good news while events fail.
  const breakerTone =
    troubles.length && each.breaker === "closed" ? "idle" : BREAKER_TONES[each.breaker];
  const working = Boolean(rates?.done || rates?.failed);
  return h(
    "article.consumer.card",
    { "data-key": name, "data-node": "consumer", "aria-label": name, ...wiring },
    h(
      "header",
      h("h2", h("i.swatch", { class: `series-${index % 6}` }), name),
      h(
        ".states",
        condition(each, troubles),
        troubles.map(({ kind, severity }) => state(severity === "critical" ? "bad" : "warn", kind)),
        state(breakerTone, `breaker ${each.breaker}`),
        dead_letters > 0 &&
          h(
            "a.state.bad",
            { href: address("#/dead-letters", { consumer: name }) },
            `${count(dead_letters)} dead`,
          ),
      ),
      h(".actions", controls(each, status.drills_allowed, refresh)),
    ),
    h(
      ".stages",
      h(
        "div",
        h("h3", "Lanes", h("span", outlook(each))),
        lane("vip", queues?.vip),
        lane("normal", queues?.normal),
      ),
      arrow("M2 12h26m-5-5 5 5-5 5", working && "moving"),
      h(
        ".workers",
        h("h3", counted(each.workers.length, "worker")),
        h("p.figure", rate(rates?.done), h("small", " done/s")),
        h("p.note", `${count(sum(each.workers, (worker) => worker.in_flight))} in hand`),
      ),
      arrow("M2 7h26m-4-4 4 4-4 4M28 17H2m4-4-4 4 4 4", rates?.failed > 0 && "failing"),
      h(
        "div",
        h("h3", "Retry queues", h("span", rates?.failed > 0 && `${rate(rates.failed)} failed/s`)),
        h("ul.tiers", queues ? queues.retries.map(tier) : h("li", "–")),
      ),
    ),
    each.breaker_error && h("p.reason", each.breaker_error),
  );
}

function condition({ state: held, workers, paused_by, queues, breaker }, troubles) {
  if (held === "paused" && (queues?.vip.attached || queues?.normal.attached))
    return state("warn", "pausing: a worker has not stopped");
  if (held === "paused") return state("warn", paused_by ? `paused by ${paused_by}` : "paused");
  if (held === "shed") return state("warn", "held back");
  if (!workers.length) return state("warn", "no worker");
  return !troubles.length && breaker === "closed" && state("good", "running");
}

function outlook({ backlog, rates, drain_seconds }) {
  if (!backlog || !rates) return null;
  return drain_seconds ? `drains in ${span(drain_seconds)}` : "not draining";
}

const arrow = (d, tone) =>
  svg(
    "svg.arrow",
    { viewBox: "0 0 30 24", class: tone, "aria-hidden": "true" },
    svg("path", { d }),
  );
const depth = (queue) => (queue?.missing ? "missing" : compact(queue?.ready));

/** The bar is logarithmic, and full at a million. */
function lane(label, queue) {
  const filled = Math.log10((queue?.ready ?? 0) + 1) / 6;
  return h(
    ".lane",
    { title: queue?.name },
    h("span", label),
    h("progress", { value: filled.toFixed(3), "aria-hidden": "true" }),
    h("b", depth(queue)),
  );
}

function tier(queue) {
  return h(
    "li",
    { title: queue.name, class: (queue.ready > 0 || queue.missing) && "filled" },
    h("b", depth(queue)),
    h("span", queue.name.split(".").pop()),
  );
}

function controls({ name, state: held, breaker }, drillsAllowed, refresh) {
  const post = async (path, success, query) => {
    await report(call("POST", path, { query }), success);
    refresh();
  };
  const own = encodeURIComponent(name);
  const pause = () =>
    post(`consumers/${own}/pause`, ({ stopped, message }) => [message, stopped ? "good" : "warn"]);
  const resume = () => post(`consumers/${own}/resume`, `Resumed ${name}.`);
  const reset = () => post(`circuit-breakers/${own}/reset`, `Closed the breaker of ${name}.`);
  const drill = async () => {
    const consequence =
      "It stops consuming for a few seconds and then goes on by itself. No event is lost.";
    if (await ask(`Trip the breaker of ${name}?`, consequence, { verb: "Start the drill" })) {
      await post("simulate-failure", `The drill of ${name} has begun.`, { task_type: name });
    }
  };
  const small = (label, action) =>
    button(label, action, { class: "small", "aria-label": `${label}: ${name}` });
  return [
    breaker === "closed"
      ? drillsAllowed
        ? small("Drill", drill)
        : h("span")
      : small("Reset breaker", reset),
    held === "paused" ? small("Resume", resume) : small("Pause", pause),
  ];
}
