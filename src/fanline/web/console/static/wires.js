// Joins the drawing's boxes with curves, wherever the layout has put them.

import { render, svg } from "./dom.js";

const GUTTER = 13;
const BEND = 10;

export function connect(canvas, nodes) {
  const origin = canvas.getBoundingClientRect();
  const boxes = (kind) =>
    [...nodes.querySelectorAll(`[data-node=${kind}]`)].map((node) => {
      const { x, y, width, height } = node.getBoundingClientRect();
      const [left, top] = [x - origin.x, y - origin.y];
      return {
        ...node.dataset,
        left,
        right: left + width,
        top,
        bottom: top + height,
        x: left + width / 2,
        y: top + height / 2,
      };
    });
  const [[outbox], [exchange], consumers, [dead]] = ["outbox", "exchange", "consumer", "dead"].map(
    boxes,
  );
  if (!outbox) return;
  const [first, into, outOf] =
    exchange.top > outbox.bottom ? [down, downTheLeft, downTheRight] : [across, across, across];
  const wires = [
    [first(outbox, exchange), outbox.out],
    ...consumers.flatMap((box) => [
      [into(exchange, box), box.in],
      [outOf(box, dead), box.out ?? "unused"],
    ]),
  ];
  render(
    canvas,
    wires.map(([d, tone]) => svg("path.wire", { d, class: tone })),
    wires.map(([d, tone]) => svg("path.pulse", { d, class: tone })),
  );
}

function across(from, to) {
  const middle = (from.right + to.left) / 2;
  return `M${from.right} ${from.y}C${middle} ${from.y} ${middle} ${to.y} ${to.left} ${to.y}`;
}

const down = (from, to) => `M${from.x} ${from.bottom}V${to.top}`;

function downTheLeft(from, to) {
  const x = to.left - GUTTER;
  return `M${from.left} ${from.y}H${x + BEND}q${-BEND} 0 ${-BEND} ${BEND}V${to.y - BEND}q0 ${BEND} ${BEND} ${BEND}H${to.left}`;
}

function downTheRight(from, to) {
  const x = from.right + GUTTER;
  return `M${from.right} ${from.y}H${x - BEND}q${BEND} 0 ${BEND} ${BEND}V${to.y - BEND}q0 ${BEND} ${-BEND} ${BEND}H${to.right}`;
}
