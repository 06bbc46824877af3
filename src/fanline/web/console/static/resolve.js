// Replays and discards: asks first, shows progress, and lets the reader cancel.

import { follow, get } from "./api.js";
import { askAfter, closed, openDialog } from "./dialogs.js";
import { h, render } from "./dom.js";
import { count, counted } from "./format.js";
import { scope } from "./letter-filters.js";
import { button, causeList, facts, failure, sentence } from "./parts.js";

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
const ENDINGS = {
  finished: ["good", "Replay finished", "No replayed event is still waiting."],
  queued: ["warn", "Replay queued", "What waits is safely queued, and will be handled."],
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
async function agree(selection, consequence, options) {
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
      };
    },
    options,
  );
  return answers && { ...agreed, query: { ...agreed.query, ...answers } };
}

/** Each resolves, once its dialog is closed, to whether it was begun. */
export async function replay(selection) {
  const consequence = "A few go first, and the rest follow only as fast as they succeed.";
  const agreed = await agree(selection, consequence, { verb: "Replay", fields: REPLAY_FIELDS });
  return Boolean(agreed) && watchReplay(agreed);
}

/** For a letter that is open in front of the reader, so there is nothing more to show. */
export const replayOne = (query) => watchReplay({ query, total: 1 });

function watchReplay({ query, total }) {
  return watch("Replay", "dead-letters/retry", query, (so, outcome) => {
    const [tone, title, advice] = ENDINGS[so.outcome in ENDINGS ? so.outcome : outcome] ?? [];
    return {
      title: title ?? "Replaying",
      share: ((so.done ?? 0) + (so.died ?? 0) + (so.skipped ?? 0)) / (so.selected || total),
      lines: [
        facts({
          Sent: `${count(so.replayed ?? 0)} of ${count(so.selected || total)}`,
          Done: count(so.done ?? 0),
          Waiting: count(so.waiting ?? 0),
          "Died again": count(so.died ?? 0),
        }),
        (so.why || advice) &&
          h(
            "p.notice",
            { class: tone ?? "warn" },
            sentence([so.why, advice].filter(Boolean).join(" ")),
          ),
        so.skips?.map((skip) =>
          h("p.notice.warn", sentence(`Skipped ${counted(skip.count, "letter")}: ${skip.why}`)),
        ),
      ],
    };
  });
}

export async function discard(selection) {
  const consequence =
    "The consumer will never handle these events, even if they come again. This cannot be undone.";
  const options = { verb: "Discard", tone: "danger", fields: { note: NOTE } };
  const { query, total } = (await agree(selection, consequence, options)) ?? {};
  return (
    Boolean(query) &&
    watch("Discard", "dead-letters/discard", query, (so, outcome) => {
      const done = so.discarded ?? so.done ?? 0;
      return {
        title: { finished: "Discarded", cancelled: "Discard cancelled" }[outcome] ?? "Discarding",
        share: done / total,
        lines: h("p", `${count(done)} of ${counted(total, "letter")}`),
      };
    })
  );
}

/** The work lasts as long as its request, so closing the dialog or the tab cancels it. */
async function watch(name, path, query, describe) {
  const request = new AbortController();
  const body = h(".stack");
  const control = button("Cancel", () =>
    outcome === "running" ? request.abort() : dialog.close(),
  );
  const dialog = openDialog("question", name, body, h(".actions", control));
  const over = closed(dialog).then(() => request.abort());
  let [known, outcome, error] = [{}, "running", null];

  function draw() {
    const { title, share, lines } = describe(known, outcome);
    render(
      body,
      h("h2", { "aria-live": "polite" }, error ? `${name} interrupted` : title),
      h("progress", { value: Math.min(share, 1), "aria-label": "Progress" }),
      lines,
      error && failure(error),
    );
    control.textContent = outcome === "running" ? "Cancel" : "Close";
  }

  draw();
  try {
    for await (const report of follow(path, query, request.signal)) {
      if (report.error) throw new Error(report.error);
      known = report.result ?? report.progress;
      if (report.result) outcome = "finished";
      draw();
    }
    if (outcome === "running")
      throw new Error("The connection ended early. What was not reached stays open.");
  } catch (cause) {
    [outcome, error] = request.signal.aborted ? ["cancelled", null] : ["failed", cause];
    draw();
  }
  await over;
  return true;
}
