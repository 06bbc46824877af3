// The small pieces that every page uses.

import { h } from "./dom.js";
import { address, count, relative, stamp } from "./format.js";

/** A word with a dot. `tone` is good, warn, bad or idle. */
export const state = (tone, text) => h("span.state", { class: tone }, text);
export const button = (label, onclick, more = {}) =>
  h("button", { type: "button", onclick, ...more }, label);
export const when = (time) =>
  time
    ? h(
        "span.when",
        h("time", { datetime: new Date(time).toISOString() }, stamp(time)),
        " ",
        h("small", relative(time)),
      )
    : "–";
export const heading = (title, lead) => h(".heading", h("h1", title), h("p", lead));
export const loading = () =>
  h(".loading", { role: "status", "aria-label": "Loading" }, h("i"), h("i"), h("i"));
export const empty = (title, ...advice) => h(".empty", h("strong", title), h("p", advice));

/** A sentence of fanline's own, with its `commands` set as code. */
export const sentence = (text) =>
  text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));
export const failure = (error) => h("p.notice.bad", { role: "alert" }, sentence(error.message));

/** What `poll` found: an error above the last good data, or a placeholder until there is either. */
export function polled({ data, at, error }, draw) {
  return [
    h(".failure", error && failure(error)),
    error && data && at && h("p.notice.warn", "What follows is from ", when(at), "."),
    data ? draw(data) : !error && loading(),
  ];
}

export const eventLink = (event_id, text = event_id) =>
  h("a.mono", { href: address("#/trace", { event_id }) }, text);
export const keyLink = (key) => h("a", { href: address("#/trace", { key }) }, key);

export function facts(pairs) {
  const known = Object.entries(pairs).filter(([, value]) => value != null && value !== "");
  return h(
    "dl.facts",
    known.map(([name, value]) => h("div", h("dt", name), h("dd", value))),
  );
}

/** `rows` are `{ key, cells }`. On a phone each row is a card, so each cell carries its label. */
export function table(name, columns, rows) {
  const label = (index) => (typeof columns[index] === "string" ? columns[index] : "");
  return h(
    "table",
    { "aria-label": name },
    h(
      "thead",
      h(
        "tr",
        columns.map((column) => h("th", { scope: "col" }, column)),
      ),
    ),
    h(
      "tbody",
      rows.map(({ key, cells }) =>
        h(
          "tr",
          { "data-key": key },
          cells.map((cell, index) => h("td", { "data-label": label(index) }, cell)),
        ),
      ),
    ),
  );
}

/** A card with a title, and with buttons or a note beside that. */
export const card = (title, beside, ...content) =>
  h(
    "section.card",
    { "data-key": title, "aria-label": title, tabindex: -1 },
    h("header.top", h("h2", title), beside),
    content,
  );

/** What an action will touch. Each line is a number, and what it counts. */
export const tally = (lines) =>
  h(
    "ul.touched",
    { "aria-label": "What it will touch" },
    lines.map(([number, what]) => h("li", h("b", count(number)), h("span", what))),
  );

/** Nobody tells fanline what became of another program's message, so it is never done. */
export function letterState({ state: name, foreign }) {
  const shown = foreign && name === "replayed" ? "returned" : name;
  return state({ open: "bad", replayed: "warn", done: "good" }[shown] ?? "idle", shown);
}
