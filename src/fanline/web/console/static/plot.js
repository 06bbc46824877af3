// One figure of the last hour, with a line per consumer. The pointer or the arrow keys read it off.

import { h, render, svg } from "./dom.js";
import { clock, compact, rate, span } from "./format.js";
import { empty, failure, loading } from "./parts.js";

const HEIGHT = 150;
const [LEFT, RIGHT, TOP, BOTTOM] = [40, 6, 8, 22];
const KEYS = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity };

export class Plot {
  #result = {};
  #cursor = null;

  constructor(title, figure, signal) {
    Object.assign(this, { title, figure });
    this.element = h("figure.plot.card", {
      tabindex: 0,
      "aria-label": `${title}. The arrow keys move through time.`,
    });
    this.element.onpointermove = (event) => this.#point(this.#nearest(event));
    this.element.onpointerleave = this.element.onblur = () => this.#point(null);
    this.element.onkeydown = (event) => {
      if (!(event.key in KEYS)) return;
      event.preventDefault();
      const last = this.#points.length - 1;
      this.#point(Math.max(0, Math.min(last, (this.#cursor ?? last) + KEYS[event.key])));
    };
    const resizing = new ResizeObserver(() => requestAnimationFrame(() => this.#draw()));
    resizing.observe(this.element);
    signal.addEventListener("abort", () => resizing.disconnect());
  }

  show(result) {
    this.#result = result;
    this.#draw();
  }

  get #points() {
    return this.#result.data?.points ?? [];
  }

  get #width() {
    return this.element.firstChild?.clientWidth || 300;
  }

  #x(point) {
    const [first, last] = [this.#points[0], this.#points.at(-1)].map(({ at }) => new Date(at));
    return LEFT + ((new Date(point.at) - first) / (last - first)) * (this.#width - LEFT - RIGHT);
  }

  #nearest(event) {
    const x = event.clientX - this.element.firstChild.getBoundingClientRect().left;
    const distances = this.#points.map((point) => Math.abs(this.#x(point) - x));
    return distances.indexOf(Math.min(...distances));
  }

  #point(index) {
    this.#cursor = index;
    this.#draw();
  }

  #draw() {
    const { data, error } = this.#result;
    const points = this.#points;
    if (points.length < 2) {
      const nothing = empty(
        "Nothing to plot yet",
        "The monitor takes the samples. ",
        h("code", "fanline up"),
        " runs one.",
      );
      return render(
        this.element,
        h("figcaption", h("h2", this.title)),
        data ? nothing : error ? failure(error) : loading(),
      );
    }
    const chosen = points[this.#cursor];
    const covered = (new Date(points.at(-1).at) - new Date(points[0].at)) / 1000;
    const names = Object.keys(points.at(-1).consumers).sort();
    const value = (point, name) => point.consumers[name]?.[this.figure];
    const top = roundUp(
      Math.max(...points.flatMap((point) => names.map((name) => value(point, name) ?? 0))),
    );
    const y = (number) => TOP + (1 - number / top) * (HEIGHT - TOP - BOTTOM);
    const line = (name) =>
      points.map((point, index) => {
        if (value(point, name) == null) return "";
        const joined = index && !point.after_gap && value(points[index - 1], name) != null;
        return `${joined ? "L" : "M"}${this.#x(point).toFixed(1)} ${y(value(point, name)).toFixed(1)}`;
      });
    render(
      this.element,
      h(
        "figcaption",
        h("h2", this.title),
        h("span.note", chosen ? clock(chosen.at) : `last ${span(covered)}`),
      ),
      svg(
        "svg",
        { width: this.#width, height: HEIGHT, "aria-hidden": "true" },
        [0, top / 2, top].map((tick) => [
          svg("path.rule", { d: `M${LEFT} ${y(tick)}H${this.#width - RIGHT}` }),
          svg("text", { x: LEFT - 8, y: y(tick) + 4, "text-anchor": "end" }, compact(tick)),
        ]),
        svg("text", { x: LEFT, y: HEIGHT - 4 }, clock(points[0].at)),
        svg(
          "text",
          { x: this.#width - RIGHT, y: HEIGHT - 4, "text-anchor": "end" },
          clock(points.at(-1).at),
        ),
        names.map((name, index) =>
          svg("path.line", { class: `series-${index % 6}`, d: line(name).join("") }),
        ),
        chosen && svg("path.cursor", { d: `M${this.#x(chosen)} ${TOP}V${y(0)}` }),
      ),
      h(
        "ul.legend",
        names.map((name, index) =>
          h(
            "li",
            h("i.swatch", { class: `series-${index % 6}` }),
            name,
            h("b", rate(value(chosen ?? points.at(-1), name))),
          ),
        ),
      ),
    );
  }
}

/** The next number that is round, and whose half is round too. */
function roundUp(number) {
  const power = 10 ** Math.floor(Math.log10(Math.max(number, 2)));
  return [1, 2, 3, 4, 6, 8, 10]
    .map((step) => step * power)
    .find((round) => round >= Math.max(number, 2));
}
