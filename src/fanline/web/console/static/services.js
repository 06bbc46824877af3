// Other services: those that this one reads, and those that read this one.

import { h } from "./dom.js";
import { count, span } from "./format.js";
import { sentence, state, when } from "./parts.js";
import { listing } from "./waiting.js";

const TONES = { connected: "good", connecting: "idle", unasked: "warn", unheard: "warn" };
const WORDS = { unasked: "no relay reads it", unheard: "no relay here hears it" };

/** With `onlyWaiting`, it leaves out those that answer and have nothing to catch up on. */
export function services({ sources = [], subscribers = [] }, { onlyWaiting = false } = {}) {
  const isWanted = (each) => !onlyWaiting || each.waiting > 0 || each.state !== "connected";
  const rows = [
    ...sources
      .filter(isWanted)
      .map((each) => row(each, each.kind === "exchange" ? "an exchange we read" : "we read it")),
    ...subscribers.filter(isWanted).map((each) => row(each, "it reads us")),
  ];
  const columns = ["Name", "Which way", "State", "Behind", "Last heard", "Types"];
  return listing("Other services", columns, rows);
}

function row(each, way) {
  const { name, waiting, waiting_is_more, behind_seconds, unseen_types = [], refused_types } = each;
  const remark = (label, types) =>
    types.length > 0 && state("warn", `${label}: ${types.join(", ")}`);
  const flowing = each.event_types.filter(
    (type) => ![...unseen_types, ...refused_types].includes(type),
  );
  const cells = [
    h("strong", name),
    way,
    h(
      "div",
      state(TONES[each.state] ?? "bad", WORDS[each.state] ?? each.state),
      each.problem && h("p.note", sentence(each.problem)),
    ),
    h(
      "div",
      count(waiting),
      waiting_is_more && "+",
      waiting > 0 &&
        behind_seconds != null &&
        h("p.note", `the oldest for ${span(behind_seconds)}`),
    ),
    each.heard_at ? when(each.heard_at) : "never",
    h(
      ".lines",
      flowing.length > 0 && h("span", flowing.join(", ")),
      remark("not seen yet", unseen_types),
      remark("refused", refused_types),
    ),
  ];
  return { key: `${name} ${way}`, cells };
}
