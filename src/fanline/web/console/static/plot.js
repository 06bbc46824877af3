// One figure over time, with a line per consumer and a dashed line at each mark.

import { h, svg } from "./dom.js";

const HEIGHT = 128;
const [LEFT, RIGHT, TOP, BOTTOM] = [48, 6, 14, 20];
export const GLYPHS = {
  pause: "M2 1h2.5v8H2zM6 1h2.5v8H6z",
  resume: "M2 1l7 4-7 4z",
  replay: "M5 1a4 4 0 1 0 0 8 4 4 0 0 0 0-8z",
  version: "M5 0l5 5-5 5-5-5z",
};

/** Gives the position of a time. A mark may be newer than the last point. */
export function timeScale({ points, marks }, width) {
  const [first, ...ends] = [points[0], points.at(-1), ...marks].map(({ at }) => +new Date(at));
  const last = Math.max(...ends);
  const x = (at) => LEFT + ((new Date(at) - first) / (last - first)) * (width - LEFT - RIGHT);
  return Object.assign(x, { first, last });
}

/** `view` is what all plots share: `points`, `marks`, `names`, the `chosen` point, and styles. */
export function plot({ figure, written, ticks }, view, width) {
  const { points, marks, names, chosen, colour, time } = view;
  const value = (point, name) => point.consumers[name]?.[figure];
  const most = Math.max(
    0,
    ...points.flatMap((point) => names.map((name) => value(point, name) ?? 0)),
  );
  const [x, top] = [timeScale(view, width), ticks(most)];
  const y = (number) => TOP + (1 - number / top) * (HEIGHT - TOP - BOTTOM);
  const line = (name) =>
    points.map((point, index) => {
      if (value(point, name) == null) return "";
      const to = `${x(point.at).toFixed(1)} ${y(value(point, name)).toFixed(1)}`;
      const joined = index && !point.after_gap && value(points[index - 1], name) != null;
      return joined ? `L${to}` : `M${to}h0`; // A point on its own shows as a dot.
    });
  const mark = ({ at, kind, consumer }) =>
    svg(
      "g.mark",
      { class: colour(consumer), transform: `translate(${(x(at) - 5).toFixed(1)})` },
      svg("path.glyph", { d: GLYPHS[kind] }),
      svg("path.drop", { d: `M5 ${TOP - 2}V${y(0)}` }),
    );
  return [
    svg(
      "svg",
      { width, height: HEIGHT, "aria-hidden": "true" },
      [0, top / 2, top].map((tick) => [
        svg("path.rule", { d: `M${LEFT} ${y(tick)}H${width - RIGHT}` }),
        svg(
          "text",
          { x: LEFT - 8, y: y(tick) + 4, "text-anchor": "end" },
          tick ? written(tick) : "0",
        ),
      ]),
      svg("text", { x: LEFT, y: HEIGHT - 4 }, time(x.first)),
      svg("text", { x: width - RIGHT, y: HEIGHT - 4, "text-anchor": "end" }, time(x.last)),
      marks.filter(({ at }) => x(at) >= LEFT).map(mark),
      names.map((name) => svg("path.line", { class: colour(name), d: line(name).join("") })),
      chosen && svg("path.cursor", { d: `M${x(chosen.at)} ${TOP}V${y(0)}` }),
    ),
    h(
      "ul.legend",
      names.map((name) => {
        const number = value(chosen ?? points.at(-1), name);
        const figures = h("b", number == null ? "–" : written(number));
        return h("li", h("i.swatch", { class: colour(name) }), name, figures);
      }),
    ),
  ];
}
