// The page of dead letters: their causes, and under them the letters themselves.

import { get, save } from "./api.js";
import { report } from "./dialogs.js";
import { h, render } from "./dom.js";
import { address, count, counted } from "./format.js";
import { inspect } from "./inspector.js";
import { ago, button, empty, heading, letterState, polled, table } from "./parts.js";
import { poll } from "./polling.js";
import { discard, replay } from "./resolve.js";

const PAGE = 25;
const CAUSES = 20;
const STATES = ["open", "replayed", "done", "discarded", "any"];

export function lettersPage(root, { query, signal, status }) {
  const { letter, ...given } = query;
  const filters = {
    consumer: given.consumer,
    error: given.error,
    group: given.group,
    state: given.state ?? "open",
  };
  const picked = new Set();
  const content = h(".stack");
  let cursors = [];
  let latest = {};

  // An answer keeps its filters, so that a button acts on exactly what is shown beside it.
  const load = async (until) => {
    const shown = { ...filters };
    const [page, causes] = await Promise.all([
      get("dead-letters", { ...shown, limit: PAGE, before: cursors.at(-1) }, until),
      get("dead-letters/groups", { ...shown, limit: CAUSES }, until),
    ]);
    return { ...page, causes, shown };
  };
  const refresh = poll(load, 4, signal, (result) => {
    latest = result;
    if (result.data?.dead_letters.length === 0 && cursors.length) turnTo([]);
    else draw();
  });

  function turnTo(pages) {
    cursors = pages;
    picked.clear();
    refresh();
  }

  function narrow(changes) {
    Object.assign(filters, changes);
    history.replaceState(null, "", address("#/dead-letters", filters));
    turnTo([]);
  }

  async function after(change) {
    if (await change) picked.clear();
    refresh();
    status.refresh();
  }

  function draw() {
    const open = new Set(latest.data?.dead_letters.filter(isOpen).map(({ id }) => id));
    for (const id of picked) if (!open.has(id)) picked.delete(id);
    render(
      content,
      polled(latest, (data) =>
        data.total ? [causes(data.causes, data.shown), letters(data)] : nothing(data.shown, narrow),
      ),
    );
  }

  /** The selection's `as_of` leaves out what has come since its `total` was counted. */
  function verbs(selection, total, which, size) {
    return Object.entries({ Replay: replay, Discard: discard }).map(([name, verb]) =>
      button(`${name}${which}`, () => act(verb, { ...selection, state: null }, total), {
        class: size,
      }),
    );
  }

  /**
   * A click applies a filter that was only typed, so the button may be older than the form.
   * Then the page is drawn for the new filters first, and the question is about what it shows.
   */
  async function act(verb, selection, total) {
    if (!isCurrent()) {
      await refresh();
      const { shown, at, total: matching } = latest.data;
      if (!selection.all || !isCurrent() || shown.state !== "open" || !matching) return;
      [selection, total] = [{ ...shown, state: null, all: true, as_of: at }, matching];
    }
    if (!document.querySelector("dialog")) await after(verb(selection, total));
  }

  const isCurrent = () =>
    Object.entries(filters).every(([name, value]) => (value || "") === (latest.data.shown[name] || ""));

  function causes({ groups, at }, shown) {
    const title =
      groups.length === CAUSES ? `The ${CAUSES} largest causes` : counted(groups.length, "cause");
    return h(
      "section.card",
      { "aria-label": "Causes" },
      h(
        "header.top",
        h("h2", title),
        shown.group && button("Show all causes", () => narrow({ group: null }), { class: "small" }),
      ),
      h(
        "ul.causes",
        groups.map((cause) =>
          h(
            "li",
            { "data-key": cause.group },
            h("b.figure", count(cause.count)),
            h(
              "div",
              button(
                [h("strong", cause.error_type), " ", cause.error],
                () => narrow({ group: cause.group }),
                { class: "link" },
              ),
              h(
                "p.note",
                cause.consumer ?? "no consumer",
                " · ",
                cause.reason,
                " · latest ",
                ago(cause.last_at),
              ),
              cause.place && h("p.note.mono", cause.place),
            ),
            shown.state === "open" &&
              h(".actions", verbs({ ...shown, group: cause.group, as_of: at }, cause.count, "", "small")),
          ),
        ),
      ),
    );
  }

  function letters({ dead_letters: page, total, next_before, shown, at }) {
    const tick = (label, ids) =>
      h("input", {
        type: "checkbox",
        "aria-label": label,
        checked: ids.length > 0 && ids.every((id) => picked.has(id)),
        disabled: !ids.length,
        onchange: ({ target }) => {
          for (const id of ids) picked[target.checked ? "add" : "delete"](id);
          draw();
        },
      });
    const row = (each) => [
      tick(`Select letter ${each.id}`, isOpen(each) ? [each.id] : []),
      button(`#${each.id}`, () => after(inspect(each.id)), {
        class: "link",
        "aria-label": `Inspect letter ${each.id}`,
      }),
      each.consumer ?? "–",
      each.event_type ?? "–",
      h("span.clipped", `${each.error_type}: ${each.error}`),
      count(each.attempts),
      ago(each.dead_at),
      letterState(each.state),
    ];
    const everyOpen = page.filter(isOpen).map(({ id }) => id);
    const columns = [
      tick("Select this page", everyOpen),
      "Letter",
      "Consumer",
      "Type",
      "Error",
      "Attempts",
      "Died",
      "State",
    ];
    const first = cursors.length * PAGE + 1;
    const exported = (format) => () =>
      report(
        save("dead-letters/export", { ...filters, format }, `dead-letters.${format}`),
        "The export is ready.",
      );
    return h(
      "section.card",
      { "aria-label": "Letters" },
      h(
        "header.top",
        h("h2", counted(total, "letter")),
        h(
          ".actions",
          picked.size
            ? verbs({ id: [...picked], as_of: at }, picked.size, ` ${picked.size} selected`)
            : shown.state === "open" && verbs({ ...shown, all: true, as_of: at }, total, " all"),
        ),
      ),
      table(
        "Dead letters",
        columns,
        page.map((each) => ({ key: each.id, cells: row(each) })),
      ),
      h(
        "footer.top",
        h(
          ".actions",
          button("Export JSON", exported("jsonl"), { class: "small" }),
          button("Export CSV", exported("csv"), { class: "small" }),
        ),
        h(
          ".actions",
          h("span.note", `${count(first)}–${count(first + page.length - 1)}`),
          button("Newer", () => turnTo(cursors.slice(0, -1)), {
            class: "small",
            disabled: !cursors.length,
          }),
          button("Older", () => turnTo([...cursors, next_before]), {
            class: "small",
            disabled: next_before === null,
          }),
        ),
      ),
    );
  }

  root.append(
    heading(
      "Dead letters",
      "Events that a consumer gave up on. They are kept until you replay or discard them.",
    ),
    filterForm(filters, narrow, status, signal),
    content,
  );
  draw();
  if (letter) after(inspect(letter));
}

const isOpen = (letter) => letter.state === "open";

function filterForm(filters, narrow, status, signal) {
  const options = (names, chosen) =>
    names.map((name) => h("option", { value: name, selected: name === chosen }, name || "all"));
  const consumers = h("select", { name: "consumer" });
  const apply = (event) => {
    event.preventDefault();
    const typed = Object.fromEntries(new FormData(form));
    // Leaving the field after Enter reports a change too, which must not drop the chosen cause.
    if (Object.entries(typed).some(([name, value]) => value !== (filters[name] ?? "")))
      narrow({ ...typed, group: null });
  };
  const form = h(
    "form.filters",
    { role: "search", onsubmit: apply, onchange: apply },
    h(
      "label",
      "Error contains",
      h("input", {
        type: "search",
        name: "error",
        value: filters.error,
        maxlength: 500,
        placeholder: "TimeoutError",
      }),
    ),
    h("label", "Consumer", consumers),
    h("label", "State", h("select", { name: "state" }, options(STATES, filters.state))),
  );
  status.watch(({ data }) => {
    const names = new Set([
      "",
      ...(data?.consumers ?? []).map(({ name }) => name),
      filters.consumer ?? "",
    ]);
    render(consumers, options([...names], filters.consumer));
  }, signal);
  return form;
}

function nothing({ consumer, error, group, state }, narrow) {
  if (group)
    return h(
      ".card",
      empty(
        "No letter of that cause is left",
        button("Show all causes", () => narrow({ group: null })),
      ),
    );
  return h(
    ".card",
    consumer || error || state !== "open"
      ? empty("No letter matches", "Try other filters.")
      : empty(
          "No open dead letters",
          "An event lands here when its retries are spent, or its handler refuses it for good.",
        ),
  );
}
