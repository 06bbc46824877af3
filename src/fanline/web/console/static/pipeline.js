// The first page: what needs attention, the totals, the drawing and the history.

import { headline } from "./concerns.js";
import { sheetFor } from "./dialogs.js";
import { h, render, svg } from "./dom.js";
import { drawing } from "./drawing.js";
import { count, rate, span, sum } from "./format.js";
import { historySection } from "./history.js";
import { showRunbook } from "./runbook.js";
import { services } from "./services.js";
import { heldKeys } from "./waiting.js";
import { connect } from "./wires.js";

const SHEDDING_LEVELS = [1, 2, 3];

export function pipelinePage(root, { signal, status, onMove }) {
  const [summary, figures, nodes, waiting] = [h(".stack"), h("div"), h(".nodes"), h(".stack")];
  const wires = svg("svg.wires", { "aria-hidden": "true" });
  const [history, moveHistory] = historySection(status, signal);
  const flow = h("section.flow", { "aria-label": "The way of an event" }, wires, nodes);
  const body = h(".stack", figures, flow, waiting, history);
  root.append(summary, body);

  const resizing = new ResizeObserver(() => connect(wires, nodes));
  resizing.observe(nodes);
  signal.addEventListener("abort", () => resizing.disconnect());

  status.watch((known) => {
    const { data, isLive } = known;
    render(summary, headline(known));
    body.hidden = !data?.consumers;
    body.classList.toggle("stale", !isLive);
    if (body.hidden) return;
    const { consumers } = data;
    render(figures, totals(data));
    render(nodes, drawing(data, status.refresh));
    const keys = consumers.flatMap((each) => each.held_keys);
    render(
      waiting,
      heldKeys(
        keys,
        sum(consumers, (each) => each.keys_held),
      ),
      services(data),
    );
    connect(wires, nodes);
  }, signal);

  const moveRunbook = sheetFor("runbook", showRunbook);
  onMove(() => {
    moveHistory();
    moveRunbook();
  });
}

function totals({ consumers, broker_error, shedding_level, shedding_effect, monitored }) {
  const total = (pick) => (broker_error ? null : sum(consumers, pick));
  const rated = (pick) => (consumers.some((each) => each.rates) ? total(pick) : null);
  const oldest = Math.max(0, ...consumers.map((each) => each.backlog_age_seconds ?? 0));
  const retrying = total((each) => sum(each.queues?.retries ?? [], (queue) => queue.ready));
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
      oldest ? `the oldest for ${span(oldest)}` : "in the lanes, or held",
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
