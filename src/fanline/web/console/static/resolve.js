// Replays and discards: shows what they will touch, asks, and says what they achieved.

import { get } from "./api.js";
import { askAfter } from "./dialogs.js";
import { h } from "./dom.js";
import { count, counted, sum } from "./format.js";
import { scope } from "./letter-filters.js";
import { facts, sentence, tally } from "./parts.js";
import { skips, watch } from "./progress.js";

const SHOWN_CAUSES = 5;
const NOTE = ["Note for the record (optional)", { maxlength: 1000 }];
const REPLAY_FIELDS = {
  rate: [
    "Events per second (optional)",
    { type: "number", min: 0.001, step: "any", placeholder: "as fast as they succeed" },
  ],
  max_deaths: ["Halt when more than this many die again", { type: "number", min: 0, value: 0 }],
  note: NOTE,
};
const QUEUE = { to: ["Queue for messages that name none (optional)", { maxlength: 255 }] };
// What it achieved. Only a replay whose events all succeeded is green.
const VERDICTS = {
  done: ["good", "Replay finished"],
  returned: ["idle", "Returned to their queue", "Whether they succeeded there is not known here."],
  pending: ["warn", "Replay queued", "What waits is safely queued, and will be handled."],
  partial: ["warn", "Replayed in part"],
  failed: ["bad", "Replay failed", "Mend the cause, and replay again."],
  nothing: ["bad", "Nothing was replayed"],
};
// Why it ended early.
const ENDINGS = {
  halted: [
    "bad",
    "Replay halted",
    "The other letters stay open. Mend the cause, and replay again.",
  ],
  stalled: [
    "warn",
    "Replay stopped",
    "The other letters stay open. Replay again when events flow.",
  ],
  cancelled: [
    "warn",
    "Replay cancelled",
    "What was sent will still be handled. The other letters stay open.",
  ],
};

/** Counts the selection by cause, and asks. Resolves to just what was counted, or to null. */
async function agree(selection, consequence, { forForeign, ...options }) {
  const { all, state, ...filters } = selection;
  let agreed;
  const answers = await askAfter(
    "Counting the letters",
    async (signal) => {
      const open = { ...filters, state: "open" };
      const { total, at } = await get("dead-letters", { ...open, limit: 1 }, signal);
      const pinned = { ...open, as_of: at, limit: SHOWN_CAUSES };
      const { groups } = await get("dead-letters/groups", pinned, signal);
      agreed = { total, query: { ...filters, all, as_of: at } };
      return {
        question: `${options.verb} ${counted(total, "letter")}?`,
        touched: [h("p", scope(filters)), causeList(groups, total)],
        consequence: total ? consequence : "None of them is still open.",
        nothing: !total,
        fields: groups.some(({ source }) => source?.startsWith("queue ")) && forForeign,
      };
    },
    options,
  );
  return answers && { ...agreed, query: { ...agreed.query, ...answers } };
}

function causeList(groups, total) {
  const rest = total - sum(groups, (each) => each.count);
  const lines = groups.map((each) => [
    each.count,
    [
      h("span.clamped", h("strong", each.error_type), " ", each.error),
      h("span.note", each.consumer ?? each.source),
    ],
  ]);
  return tally(rest > 0 ? [...lines, [rest, "of other causes"]] : lines);
}

/** Each resolves, once its dialog is closed, to something true if it was begun. */
export async function replay(selection) {
  const consequence = "A few go first, and the rest follow only as fast as they succeed.";
  const agreed = await agree(selection, consequence, {
    verb: "Replay",
    fields: REPLAY_FIELDS,
    forForeign: QUEUE,
  });
  return Boolean(agreed) && watchReplay(agreed);
}

/** For a letter that is open in front of the reader, so there is nothing more to show. */
export const replayOne = (query) => watchReplay({ query, total: 1 });

function watchReplay({ query, total }) {
  return watch("Replay", "dead-letters/retry", query, (so, outcome) => {
    const { replayed = 0, done = 0, returned = 0, died = 0, skipped = 0, waiting = 0 } = so;
    const selected = so.selected || total;
    const allDied = so.verdict === "failed" && replayed === selected;
    const early = outcome === "cancelled" ? outcome : !allDied && so.outcome;
    const [tone, title, advice] =
      ENDINGS[early] ?? (outcome === "finished" ? VERDICTS[so.verdict] : []);
    const words = [so.summary, so.why, advice].filter(Boolean).join(" ");
    return {
      title: title ?? "Replaying",
      tone,
      share: (done + returned + died + skipped) / selected,
      lines: [
        facts({
          Sent: `${count(replayed)} of ${count(selected)}`,
          Done: returned && !done ? null : count(done),
          Returned: returned ? count(returned) : null,
          Waiting: count(waiting),
          "Died again": count(died),
        }),
        words && h("p.notice", { class: tone ?? "warn" }, sentence(words)),
        skips(so, "letter"),
      ],
    };
  });
}

export async function discard(selection) {
  const consequence =
    "The consumer will never handle these events, even if they come again. This cannot be undone.";
  const options = { verb: "Discard", tone: "danger", fields: { note: NOTE } };
  const agreed = await agree(selection, consequence, options);
  if (!agreed) return false;
  return watch("Discard", "dead-letters/discard", agreed.query, (so, outcome) => {
    const done = so.discarded ?? so.done ?? 0;
    const finished = done ? "Discarded" : "Nothing was discarded";
    return {
      title: { finished, cancelled: "Discard cancelled" }[outcome] ?? "Discarding",
      share: done / agreed.total,
      lines: h("p", `${count(done)} of ${counted(agreed.total, "letter")}`),
    };
  });
}
