// The filters of the dead-letter page, as a form and in words.

import { h, render } from "./dom.js";
import { instant, saidTime, typedTime } from "./format.js";

export const FILTERS = [
  "error",
  "consumer",
  "event_type",
  "source",
  "since",
  "until",
  "state",
  "group",
];
const STATES = ["open", "replayed", "done", "discarded", "any"];
const TIMES = ["since", "until"];

export const filtersOf = (query) => ({
  ...Object.fromEntries(FILTERS.map((name) => [name, query[name] || undefined])),
  state: query.state || "open",
});
export const areSame = (one, other) => FILTERS.every((name) => one[name] === other[name]);

/** `narrow(changes)` is called with what the reader changed. `show` puts the address's filters in. */
export function filterForm(narrow) {
  let filters = {};
  const options = (names) => names.map((name) => h("option", { value: name }, name || "all"));
  const field = (label, name, more) =>
    h("label", label, h("input", { name, maxlength: 500, autocomplete: "off", ...more }));
  const written = (name) => (TIMES.includes(name) ? typedTime(filters[name]) : filters[name]) ?? "";
  const [consumers, sources] = ["consumer", "source"].map((name) => h("select", { name }));
  const types = h("datalist", { id: "types" });
  const seen = { consumer: new Set([""]), source: new Set([""]), event_type: new Set() };

  function apply(event) {
    event?.preventDefault();
    const changes = [...new FormData(form)]
      .filter(([name, value]) => value !== written(name))
      .map(([name, value]) => [name, TIMES.includes(name) ? instant(value.trim()) : value]);
    if (changes.length) narrow(Object.fromEntries(changes));
  }

  const form = h(
    "form.filters",
    { role: "search", "aria-label": "Filters", onsubmit: apply, onchange: apply },
    field("Error contains", "error", { type: "search", placeholder: "TimeoutError" }),
    h("label", "Consumer", consumers),
    field("Type", "event_type", { list: "types", placeholder: "all" }),
    h("label", "Source", sources),
    h("label", "State", h("select", { name: "state" }, options(STATES))),
    field("Died since", "since", { placeholder: "2h, or 03:15" }),
    field("Died before", "until", { placeholder: "now" }),
    types,
    h("button", { hidden: true }), // Without one, Enter does nothing in a form of several fields.
  );

  /** Adds the names that these letters or causes have to what can be chosen. */
  function offer(rows) {
    for (const [name, list] of [
      ["consumer", consumers],
      ["source", sources],
      ["event_type", types],
    ]) {
      for (const row of rows) if (row[name]) seen[name].add(row[name]);
      if (list.children.length === seen[name].size) continue;
      render(list, options([...seen[name]].sort()));
      list.value = written(name);
    }
    sources.parentNode.hidden = seen.source.size === 1;
  }

  function show(next) {
    filters = next;
    offer([{ ...filters, event_type: null }]);
    for (const name of FILTERS) {
      const input = form.elements[name];
      if (input && input.value !== written(name)) input.value = written(name);
    }
  }

  return { form, apply, offer, show };
}

/** Says in words which letters a selection holds. */
export function scope({ id, consumer, event_type, source, error, group, since, until }) {
  if (id)
    return `Only ${[id]
      .flat()
      .map((each) => `#${each}`)
      .join(", ")}.`;
  const filters = [
    consumer && `of the consumer ${consumer}`,
    event_type && `of the type ${event_type}`,
    source && `from ${source}`,
    error && `whose error contains “${error}”`,
    group && "of this cause",
    since && `that died since ${saidTime(since)}`,
    until && `that died before ${saidTime(until)}`,
  ].filter(Boolean);
  return filters.length
    ? `Open letters ${filters.join(", ")}.`
    : "All open letters, with no filter.";
}
