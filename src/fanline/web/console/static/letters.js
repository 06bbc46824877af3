// The page of dead letters: their causes, and under them the letters themselves.

import { get, save } from "./api.js";
import { report, sheetFor, toast } from "./dialogs.js";
import { h, render } from "./dom.js";
import { count, counted } from "./format.js";
import { inspect } from "./inspector.js";
import { areSame, filterForm, filtersOf } from "./letter-filters.js";
import { button, empty, heading, letterState, polled, table, when } from "./parts.js";
import { go, here, hereWith } from "./place.js";
import { poll } from "./polling.js";
import { discard, replay } from "./resolve.js";

const PAGE = 25;
const CAUSES = 20;
const MAX_TICKS = 300; // They travel in an address, which proxies cut off at 8 KB.
const FIRST_PAGE = { before: null, top: null };
const NO_TICKS = { ticked: null, top: null };

const isOpen = (letter) => letter.state === "open";
const numbers = (list = "") => list.match(/\d+/g)?.map(Number) ?? [];

/** `before` has the cursor of each page turned, and `top` holds the first page still. */
function wanted() {
  const { query } = here();
  const ticked = numbers(query.ticked).slice(0, MAX_TICKS);
  return { filters: filtersOf(query), cursors: numbers(query.before), top: query.top, ticked };
}

export function lettersPage(root, { signal, status, onMove }) {
  const content = h(".stack");
  const filters = filterForm((changes) => go(hereWith({ ...changes, ...FIRST_PAGE, ...NO_TICKS })));
  const showLetter = sheetFor("letter", (id) => inspect(id, changed));
  let latest = {};
  let refresh;

  // An answer keeps its filters, so that a button acts on exactly what is shown beside it.
  async function load(until) {
    const { filters: shown, cursors, top, ticked } = wanted();
    const list = (more) => get("dead-letters", { ...shown, limit: PAGE, ...more }, until);
    // Arriving letters must not push away the rows that the reader is working on.
    const isInUse = content.querySelector("tbody:focus-within") && isCurrent();
    const held = !cursors.length && (top ?? (isInUse && latest.data.dead_letters[0].id + 1));
    const [page, causes, newest, chosen] = await Promise.all([
      list({ before: cursors.at(-1) ?? (held || null) }),
      get("dead-letters/groups", { ...shown, limit: CAUSES }, until),
      held && list(),
      ticked.length && get("dead-letters", { id: ticked, state: "open", limit: MAX_TICKS }, until),
    ]);
    const stillOpen = chosen ? chosen.dead_letters.map(({ id }) => id) : [];
    return {
      ...(page.dead_letters.length || !newest ? page : newest),
      newer:
        newest && page.dead_letters.length
          ? newest.dead_letters.filter(({ id }) => id >= held).length
          : 0,
      resolved: ticked.filter((id) => !stillOpen.includes(id)),
      causes,
      cursors,
      shown,
    };
  }

  const isCurrent = () => Boolean(latest.data) && areSame(latest.data.shown, wanted().filters);

  function receive(result) {
    latest = result;
    const { data } = result;
    if (!result.error && data.cursors.length && !data.dead_letters.length)
      return go(hereWith(FIRST_PAGE), { replace: true });
    draw();
  }

  function changed() {
    refresh();
    status.refresh();
  }

  function draw() {
    const { data, at, error } = latest;
    filters.offer([
      ...(status.latest.data?.consumers ?? []).map(({ name }) => ({ consumer: name })),
      ...(data ? [...data.causes.groups, ...data.dead_letters] : []),
    ]);
    render(
      content,
      polled({ data: error && !isCurrent() ? null : data, at, error }, () =>
        data.total ? [causes(data), letters(data)] : nothing(data.shown),
      ),
    );
  }

  /** The selection's `as_of` leaves out what has come since the page counted it. */
  function verbs(selection, which, more) {
    return Object.entries({ Replay: replay, Discard: discard }).map(([name, verb]) =>
      button(`${name}${which}`, () => act(verb, selection), more),
    );
  }

  /** A click applies a filter that was only typed, so the button may be older than the form. */
  async function act(verb, selection) {
    filters.apply();
    if (!isCurrent()) {
      const { filters: typed } = wanted();
      if (!selection.all || typed.state !== "open") return;
      selection = { ...typed, all: true };
    }
    if ((await verb(selection)) && selection.id) go(hereWith(NO_TICKS), { replace: true });
    changed();
  }

  function causes({ causes: { groups, at }, shown, ...page }) {
    const title =
      groups.length === CAUSES ? `The ${CAUSES} largest causes` : counted(groups.length, "cause");
    const inBulk = shown.state === "open" && !wanted().ticked.length;
    const cause = (each) =>
      h(
        "li",
        { "data-key": each.group },
        h("b.figure", count(each.count)),
        h(
          "div",
          h(
            "a.cause",
            { href: hereWith({ group: each.group, ...FIRST_PAGE, ...NO_TICKS }) },
            h("strong", each.error_type),
            " ",
            each.error,
          ),
          h(
            "p.note",
            [owner(each), each.event_type, each.reason, "latest "].filter(Boolean).join(" · "),
            when(each.last_at),
          ),
          each.example_error !== each.error &&
            h("p.note.clipped", `such as: ${each.example_error}`),
          each.place && h("p.note.mono", each.place),
        ),
        inBulk &&
          h(".actions", verbs({ ...shown, group: each.group, as_of: at }, "", { class: "small" })),
      );
    return h(
      "section.card",
      { "data-key": "causes", "aria-label": "Causes", tabindex: -1 },
      h(
        "header.top",
        h("h2", title),
        h(
          ".actions",
          shown.group && allCauses(),
          inBulk && verbs({ ...shown, all: true, as_of: page.at }, " all"),
        ),
      ),
      h("ul.causes", groups.map(cause)),
    );
  }

  function letters({ dead_letters: page, total, newer, resolved, at }) {
    const { ticked, top, cursors } = wanted();
    const tick = (label, ids) =>
      h("input", {
        type: "checkbox",
        "aria-label": label,
        checked: ids.length > 0 && ids.every((id) => ticked.includes(id)),
        disabled: !ids.length,
        onchange: ({ target }) => {
          const next = [
            ...ticked.filter((id) => !ids.includes(id)),
            ...(target.checked ? ids : []),
          ];
          if (next.length > MAX_TICKS) {
            toast(
              `Select at most ${MAX_TICKS} letters. For more, use a filter or a cause.`,
              "warn",
            );
            return draw();
          }
          const kept = {
            ticked: next.join("."),
            top: cursors.length ? top : (top ?? page[0].id + 1),
          };
          go(hereWith(next.length ? kept : NO_TICKS), { replace: true });
        },
      });
    const row = (each) => [
      tick(`Select letter ${each.id}`, isOpen(each) ? [each.id] : []),
      h(
        "a.lead",
        { href: hereWith({ letter: each.id }), "aria-label": `Inspect letter #${each.id}` },
        `#${each.id}`,
      ),
      owner(each),
      h(
        "span",
        each.task ?? each.event_type ?? "–",
        each.consumer && each.source && h("p.note", `from ${each.source}`),
      ),
      h("span.clipped", `${each.error_type}: ${each.error}`),
      count(each.attempts),
      when(each.dead_at),
      letterState(each),
    ];
    const everyOpen = page.filter(isOpen).map(({ id }) => id);
    const columns = ["Letter", "Consumer", "Type", "Error", "Attempts", "Died", "State"];
    const chosen = ticked.filter((id) => !resolved.includes(id));
    const elsewhere = chosen.filter((id) => !everyOpen.includes(id)).length;
    const showNewest = () => {
      content.querySelector("[data-key=letters]").focus();
      go(hereWith(FIRST_PAGE), { replace: true });
    };
    return h(
      "section.card",
      { "data-key": "letters", "aria-label": "Letters", tabindex: -1 },
      h(
        "header.top",
        h(
          ".actions.start",
          h("h2", counted(total, "letter")),
          newer > 0 &&
            button(`Show ${newer}${newer === PAGE ? "+" : ""} newer`, showNewest, {
              class: "small",
            }),
        ),
        ticked.length > 0 &&
          h(
            ".actions",
            elsewhere > 0 && h("span.note", `${elsewhere} on other pages`),
            chosen.length < ticked.length &&
              h("span.note", `${ticked.length - chosen.length} resolved meanwhile`),
            verbs({ id: chosen, as_of: at }, ` ${chosen.length} selected`, {
              disabled: !chosen.length,
            }),
            button("Clear", () => go(hereWith(NO_TICKS), { replace: true }), { class: "quiet" }),
          ),
      ),
      table(
        "Dead letters",
        [tick("Select this page", everyOpen), ...columns],
        page.map((each) => ({ key: each.id, cells: row(each) })),
      ),
      footer(latest.data, ticked),
    );
  }

  root.append(
    heading(
      "Dead letters",
      "Events that a consumer gave up on. They are kept until you replay or discard them.",
    ),
    filters.form,
    content,
  );
  refresh = poll(load, 4, signal, receive);
  onMove((isFirst) => {
    filters.show(wanted().filters);
    draw();
    showLetter();
    if (!isFirst) refresh();
  });
}

function footer({ dead_letters: page, total, next_before, cursors, shown, at }, ticked) {
  const small = (label, action, disabled) => button(label, action, { class: "small", disabled });
  const [selection, which] = ticked.length
    ? [{ id: ticked }, `the ${count(ticked.length)} selected`]
    : [{ ...shown, as_of: shown.state === "open" ? at : null }, `all ${count(total)}`];
  const exported = (format) => () =>
    report(
      save("dead-letters/export", { ...selection, format }, `dead-letters.${format}`),
      `Exported ${which}.`,
    );
  const turnTo = (pages) => () => go(hereWith({ before: pages.join(".") }));
  const first = cursors.length * PAGE + 1;
  return h(
    "footer.top",
    h(
      ".actions",
      small("Export JSON", exported("jsonl")),
      small("Export CSV", exported("csv")),
      h("span.note", which),
    ),
    h(
      ".actions",
      h("span.note", `${count(first)}–${count(first + page.length - 1)}`),
      small("Newer", turnTo(cursors.slice(0, -1)), !cursors.length),
      small("Older", turnTo([...cursors, next_before]), next_before === null),
    ),
  );
}

const owner = ({ consumer, source }) => consumer ?? source ?? "no consumer";
const allCauses = () =>
  button("Show all causes", () => go(hereWith({ group: null, ...FIRST_PAGE, ...NO_TICKS })));

function nothing({ group, state, ...others }) {
  const isFiltered = Object.values(others).some(Boolean) || state !== "open";
  if (group)
    return h(
      ".card",
      empty(`No letter of that cause ${isFiltered ? "matches" : "is left"}`, allCauses()),
    );
  return h(
    ".card",
    isFiltered
      ? empty("No letter matches", h("a", { href: "#/dead-letters" }, "Clear the filters"))
      : empty(
          "No open dead letters",
          "An event lands here when its retries are spent, or its handler refuses it for good.",
        ),
  );
}
