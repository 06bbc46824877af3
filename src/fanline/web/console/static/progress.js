// Long work in a dialog: how far it is, how it ended, and a way to cancel it.

import { follow } from "./api.js";
import { closed, openDialog, toast } from "./dialogs.js";
import { h, render } from "./dom.js";
import { counted } from "./format.js";
import { button, failure, sentence } from "./parts.js";

/**
 * The work lasts as long as its request, so closing the dialog or the tab cancels it.
 * `describe(report, outcome)` gives a `title`, a `tone`, the `share` that is done, and `lines`.
 * `sent` is the request's body, if it has one.
 * Resolves, once the dialog is closed, to finished, cancelled or failed.
 */
export async function watch(name, path, query, describe, sent) {
  const request = new AbortController();
  const body = h(".stack");
  const control = button("Cancel", () =>
    outcome === "running" ? request.abort() : dialog.close(),
  );
  const dialog = openDialog("question", name, body, h(".actions", control));
  const over = closed(dialog).then(() => request.abort());
  let [known, outcome, error] = [{}, "running", null];

  function draw() {
    const { title, tone, share, lines } = describe(known, outcome);
    const value = Math.min(share || 0, 1);
    render(
      body,
      h("h2", { "aria-live": "polite" }, error ? `${name} interrupted` : title),
      h("progress", { class: error ? "bad" : tone, value, "aria-label": "Progress" }),
      lines,
      error && failure(error),
    );
    control.textContent = outcome === "running" ? "Cancel" : "Close";
  }

  draw();
  try {
    const options = { query, body: sent, signal: request.signal };
    const result = await follow("POST", path, options, (progress) => {
      known = progress;
      draw();
    });
    [known, outcome] = [result, "finished"];
  } catch (cause) {
    [outcome, error] = request.signal.aborted ? ["cancelled", null] : ["failed", cause];
  }
  draw();
  // Closing it is what cancelled the work, so this is the only place left to say so.
  if (!dialog.open) toast(`${describe(known, outcome).title}.`, "warn");
  await over;
  return outcome;
}

export const skips = (result, noun, verb = "Skipped") =>
  result.skips?.map(({ count, why }) =>
    h("p.notice.warn", sentence(`${verb} ${counted(count, noun)}: ${why}`)),
  );
