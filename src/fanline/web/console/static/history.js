// The last hour or day in plots. The pointer or the arrow keys read them all off at one time.

import { get } from "./api.js";
import { h, render, svg } from "./dom.js";
import { compact, span, stamp } from "./format.js";
import { empty, polled, when } from "./parts.js";
import { go, here, hereWith } from "./place.js";
import { GLYPHS, plot, timeScale } from "./plot.js";
import { poll } from "./polling.js";

const KEYS = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity };
const LISTED_MARKS = 6;
const NUMBERS = { written: compact, ticks: (most) => roundUp(Math.max(most, 2)) };
const TIMES = {
  written: span,
  ticks(most) {
    const unit = [86400, 3600, 60].find((length) => most > 3 * length) ?? 1;
    return unit * roundUp(Math.max(most / unit, 0.002));
  },
};
const PLOTS = {
  "Done per second": { figure: "done", ...NUMBERS },
  "Failures per second": { figure: "failed", ...NUMBERS },
  "Handler time": { figure: "handler_seconds", ...TIMES },
  Lag: { figure: "lag", ...TIMES },
  Backlog: { figure: "backlog", ...NUMBERS },
  Retrying: { figure: "retrying", ...NUMBERS },
};

/** The next number that is round, and whose half is round too. */
function roundUp(number) {
  const power = 10 ** Math.floor(Math.log10(number));
  return [1, 2, 4, 6, 8, 10].map((step) => step * power).find((round) => round >= number);
}

/** Returns its element, and the function to call when the address has changed. */
export function historySection(status, signal) {
  const element = h("section.stack", { "aria-label": "History" });
  const wantedSpan = () => (here().query.span === "day" ? "day" : "hour");
  const width = () => element.querySelector("figcaption")?.clientWidth || 300;
  let [latest, cursor] = [{}, null];

  function point(index) {
    if (index === cursor) return;
    cursor = index;
    draw();
  }

  function view({ points, marks }) {
    const current = status.latest.data?.consumers?.map(({ name }) => name) ?? [];
    const all = [
      ...new Set([...current, ...points.flatMap((each) => Object.keys(each.consumers))]),
    ];
    const only = here().query.consumer;
    return {
      all,
      points,
      marks: marks.filter(({ consumer }) => !only || (consumer ?? only) === only),
      names: only ? [only] : all,
      chosen: points[cursor],
      colour: (name) => all.includes(name) && `series-${all.indexOf(name) % 6}`,
      time: stamp,
    };
  }

  function figure([title, kind], shown) {
    const { points, chosen } = shown;
    const onpointermove = ({ currentTarget, clientX }) => {
      const x = timeScale(shown, width());
      const pointer = clientX - currentTarget.firstChild.getBoundingClientRect().left;
      const distances = points.map(({ at }) => Math.abs(x(at) - pointer));
      point(distances.indexOf(Math.min(...distances)));
    };
    const onkeydown = (event) => {
      if (!(event.key in KEYS)) return;
      event.preventDefault();
      const last = points.length - 1;
      point(Math.max(0, Math.min(last, (cursor ?? last) + KEYS[event.key])));
    };
    const leave = () => point(null);
    return h(
      "figure.plot.card",
      {
        tabindex: 0,
        "aria-label": `${title}. The arrow keys move through time.`,
        ...{ onpointermove, onkeydown, onpointerleave: leave, onblur: leave },
      },
      h("figcaption", h("h3", title), h("span.note", chosen && stamp(chosen.at))),
      plot(kind, shown, width()),
    );
  }

  function draw() {
    const shown = latest.data && view(latest.data);
    const only = here().query.consumer ?? "";
    const spanLink = (name, label) =>
      h(
        "a",
        { href: hereWith({ span: name }), "aria-current": wantedSpan() === name && "true" },
        label,
      );
    const choice = h(
      "select",
      {
        "aria-label": "Consumer",
        onchange: ({ target }) => go(hereWith({ consumer: target.value })),
      },
      [...new Set(["", ...(shown?.all ?? []), only])].map((name) =>
        h("option", { value: name }, name || "All consumers"),
      ),
    );
    const widthBefore = width();
    render(
      element,
      h(
        "header.spread",
        h("h2", "History"),
        h(".actions", choice, h(".switch", spanLink("hour", "Hour"), spanLink("day", "Day"))),
      ),
      polled(latest, () => [
        shown.points.length > 1
          ? h(
              ".plots",
              Object.entries(PLOTS).map((each) => figure(each, shown)),
            )
          : h(
              ".card",
              empty(
                "Nothing to plot yet",
                "The plots begin a few seconds after ",
                h("code", "fanline scheduler"),
                " does.",
              ),
            ),
        markList(shown),
      ]),
    );
    const select = element.querySelector("select");
    if (select.value !== only) select.value = only;
    if (width() !== widthBefore) draw();
  }

  const refresh = poll(
    (until) => get("history", { span: wantedSpan() }, until),
    5,
    signal,
    (result) => {
      latest = result;
      draw();
    },
  );
  const resizing = new ResizeObserver(() => requestAnimationFrame(draw));
  resizing.observe(element);
  signal.addEventListener("abort", () => resizing.disconnect());

  function moved() {
    if (latest.data && latest.data.span !== wantedSpan()) refresh();
    draw();
  }

  return [element, moved];
}

/** The marks in words: the latest, or those nearest to the time that is being read off. */
function markList({ marks, chosen, colour }) {
  const distance = ({ at }) => Math.abs(new Date(at) - new Date(chosen?.at ?? Date.now()));
  const near = marks.toSorted((a, b) => distance(a) - distance(b)).slice(0, LISTED_MARKS);
  const item = ({ at, kind, consumer, text }) =>
    h(
      "li",
      svg(
        "svg.mark",
        { class: colour(consumer), viewBox: "0 0 10 10", "aria-hidden": "true" },
        svg("path.glyph", { d: GLYPHS[kind] }),
      ),
      h("span", consumer && h("b", `${consumer} `), text, " ", h("span.note", when(at))),
    );
  return (
    marks.length > 0 &&
    h(
      "ul.marked",
      { "aria-label": "Marks" },
      marks
        .filter((mark) => near.includes(mark))
        .toReversed()
        .map(item),
    )
  );
}
