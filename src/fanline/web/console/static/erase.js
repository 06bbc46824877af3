// Erases the data of a search's events: first what that will touch, then what it could not reach.

import { follow } from "./api.js";
import { askAfter } from "./dialogs.js";
import { h } from "./dom.js";
import { compact, counted, plural } from "./format.js";
import { sentence, tally } from "./parts.js";
import { go } from "./place.js";
import { watch } from "./progress.js";
import { inWords } from "./query.js";

const PATH = "events/erase";
const NESTED_FIELDS = "A nested field is named by its whole path, such as customer.email.";

export async function erase(filters) {
  const wanted = { ...filters, id: [filters.id ?? []].flat() };
  let plan;
  async function look(signal, meanwhile) {
    const body = JSON.stringify({ ...wanted, dry_run: true });
    plan = await follow("POST", PATH, { body, signal }, ({ done, total }) =>
      meanwhile([
        h("progress", { value: done / total || 0, "aria-label": "Progress" }),
        total > 0 && h("p.note", `${compact(done)} of about ${compact(total)} rows`),
      ]),
    );
    const nothing = !touched(plan).length;
    return {
      question: `Erase ${counted(plan.events, "event")}?`,
      touched: [h("p", `${inWords(filters)}.`), tally(touched(plan)), warnings(plan, filters)],
      consequence: nothing
        ? "There is nothing to erase."
        : "Their data is removed wherever fanline keeps it, and those that still wait are never handled. This cannot be undone.",
      nothing,
    };
  }
  if (!(await askAfter("Looking for every copy", look, { verb: "Erase", tone: "danger" }))) return;
  let isComplete = false;
  const body = JSON.stringify({ ...wanted, shown: plan.digest });
  function follower(so, outcome) {
    isComplete = outcome === "finished" && !so.incomplete.length;
    return describe(so, outcome, filters);
  }
  await watch("Erase", PATH, {}, follower, body);
  // The address has the value that was to be forgotten. An incomplete erasure needs it again.
  if (isComplete) go("#/events", { replace: true });
}

function describe(so, outcome, filters) {
  if (outcome !== "finished")
    return {
      title: outcome === "cancelled" ? "Stopped waiting" : "Erasing",
      share: so.done / so.total,
      lines:
        outcome === "cancelled" &&
        h("p", "An erasure that has begun goes on to its end. Search again to see if it had."),
    };
  const kept = so.keys_kept > 0 && `${counted(so.keys_kept, "key")} that other events have too.`;
  return {
    title: `Erased ${counted(so.events, "event")}${so.incomplete.length ? ", but not all is done" : ""}`,
    tone: so.incomplete.length ? "bad" : undefined,
    share: 1,
    lines: [
      warnings(so, filters),
      h("h3", "What this could not reach"),
      h(
        "ul.listed",
        [kept, ...so.out_of_reach].map((text) => text && h("li", sentence(text))),
      ),
    ],
  };
}

const touched = ({ by_type, notices, other_messages, resumed, mentions }) =>
  [
    ...Object.entries(by_type).map(([type, number]) => [number, h("strong", type)]),
    [notices, notices === 1 ? "notice of a death" : "notices of their deaths"],
    [other_messages, other_messages === 1 ? "other message that matches" : "other messages that match"],
    [resumed, `${plural(resumed, "event")} of an unfinished erasure`],
    ...Object.entries(mentions).map(([what, number]) => [
      number,
      `${plural(number, "mention")} in ${what}`,
    ]),
  ].filter(([number]) => number);

function warnings({ events, incomplete, services, sources, follow_ups }, { where }) {
  const texts = [
    !events && `No event matches. ${where?.length ? NESTED_FIELDS : ""}`,
    ...incomplete.map((reason) => `This is incomplete, so run it again. ${reason}`),
    ...Object.entries(services).map(
      ([name, number]) =>
        `${name} has received ${counted(number, "event")} of these. Erase there too.`,
    ),
    ...Object.entries(sources).map(
      ([name, number]) => `${counted(number, "event")} came from ${name}. Erase there too.`,
    ),
    follow_ups > 0 &&
      `These caused ${counted(follow_ups, "other event")}, which the search does not match and this leaves.`,
  ];
  return texts.map((text) => text && h("p.notice.warn", text));
}
