// The headline. The verdict is the server's: this adds only whether that is still known to hold.

import { h } from "./dom.js";
import { address, counted, span, stamp } from "./format.js";
import { loading, sentence, when } from "./parts.js";
import { hereWith } from "./place.js";

const LETTERS = ["Dead letters", "#/dead-letters"];
const FAILING = ["Failing now", "#/failing"];
const PAGES = {
  dead_letters: LETTERS,
  old_dead_letters: LETTERS,
  failing: FAILING,
  parked: FAILING,
  breaker_open: FAILING,
  key_held: FAILING,
  job_failed: ["Jobs", "#/jobs"],
};

export function headline({ data, error, isLive, knownAt }) {
  const found = data?.concerns ?? [];
  if (!data && !error) return loading();
  const things = `${counted(found.length, "thing")} need${found.length === 1 ? "s" : ""} attention`;
  const title = !error && found.length ? things : isLive ? "All is well" : "The state is not known";
  return [
    h(
      ".heading",
      h("h1", title),
      isLive &&
        !found.length &&
        h("p", "The servers answer, every process runs, and no failure lasts."),
    ),
    error && h("p.notice.bad", { role: "alert" }, sentence(error.message)),
    found.length > 0 && h("ul.concerns.card", { "aria-label": "Concerns" }, found.map(concern)),
    !isLive && h("p.notice.warn", oldness(knownAt)),
  ];
}

/** For the other pages, whose own requests may hang for as long as a server does. */
export function alarm({ data, error, knownAt }) {
  const [gravest] = !error && data?.stale ? data.concerns : [];
  return (
    gravest &&
    h(
      "p.notice.bad",
      `${gravest.message} ${knownAt ? oldness(knownAt) : ""} `,
      h("a", { href: "#/" }, "See what to do"),
    )
  );
}

const oldness = (at) =>
  at
    ? `The figures are from ${stamp(at)}, ${span((Date.now() - at) / 1000)} ago.`
    : "There are no figures.";

function concern({ kind, consumer, subject, message, severity, since, error, remedy }) {
  const [page, path] = PAGES[kind] ?? [];
  return h(
    "li",
    { "data-key": `${kind} ${subject}`, class: severity === "critical" ? "bad" : "warn" },
    h(
      "div",
      h("p", h("span.severity", severity), " ", h("strong", message)),
      error && h("p.reason", error),
      h("p.remedy", sentence(remedy)),
    ),
    h(
      ".beside",
      h("p.note", "since ", when(since)),
      h(
        "p.links",
        page && h("a", { href: address(path, path === "#/jobs" ? {} : { consumer }) }, page),
        h("a", { href: hereWith({ runbook: kind }) }, "Runbook"),
      ),
    ),
  );
}
