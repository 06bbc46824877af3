// Replays and discards: asks first, shows progress, and lets the reader cancel.

import { follow } from "./api.js";
import { ask, closed, openDialog } from "./dialogs.js";
import { h, render } from "./dom.js";
import { count, counted } from "./format.js";
import { button, facts, failure, sentence } from "./parts.js";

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

/** Says in words which letters a selection holds. */
function scope({ id, consumer, error, group }) {
  if (id) return `Only ${[id].flat().map((each) => `#${each}`).join(", ")}.`;
  const filters = [
    consumer && `of the consumer ${consumer}`,
    error && `whose error contains “${error}”`,
    group && `with the cause ${group}`,
  ].filter(Boolean);
  return filters.length ? `Open letters ${filters.join(", ")}.` : "All open letters, with no filter.";
}

/** Each resolves, once its dialog is closed, to whether it was begun. */
export async function replay(selection, total) {
  const consequence = "A few go first, and the rest follow only as fast as they succeed.";
  const options =
    total === 1 && !selection.all
      ? {}
      : await ask(`Replay ${counted(total, "letter")}?`, `${scope(selection)} ${consequence}`, {
          verb: "Replay",
          fields: REPLAY_FIELDS,
        });
  return (
    Boolean(options) &&
    watch("Replay", "dead-letters/retry", { ...selection, ...options }, (so, outcome) => {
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
    })
  );
}

export async function discard(selection, total) {
  const consequence =
    "The consumer will never handle these events, even if they come again. This cannot be undone.";
  const options = await ask(`Discard ${counted(total, "letter")}?`, `${scope(selection)} ${consequence}`, {
    verb: "Discard",
    tone: "danger",
    fields: { note: NOTE },
  });
  return (
    Boolean(options) &&
    watch("Discard", "dead-letters/discard", { ...selection, ...options }, (so, outcome) => {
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
