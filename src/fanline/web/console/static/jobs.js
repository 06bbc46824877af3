// Scheduled jobs, their recent runs, and a way to run one now.

import { call, get } from "./api.js";
import { ask, closed, openDialog, report } from "./dialogs.js";
import { h, render } from "./dom.js";
import { address, count, moment, span } from "./format.js";
import { button, empty, heading, polled, state, table, when } from "./parts.js";
import { poll } from "./polling.js";

const TONES = { succeeded: "good", failed: "bad", retrying: "warn", held: "warn" };
const toneOf = (run) => TONES[run.status] ?? "idle";
const runsOf = (name) => `jobs/${encodeURIComponent(name)}/runs`;

export function jobsPage(root, { signal }) {
  const content = h(".stack");
  root.append(heading("Jobs", "What runs on a schedule, and how its latest runs went."), content);
  const show = (result) =>
    render(
      content,
      polled(result, ({ jobs }) =>
        h(
          ".card",
          jobs.length
            ? table(
                "Jobs",
                ["Job", "Consumer", "Schedule", "Next", "Last run", "Recent", h("span")],
                jobs.map(row),
              )
            : empty(
                "No jobs yet",
                "They appear once ",
                h("code", "fanline scheduler"),
                " has run.",
              ),
        ),
      ),
    );
  const refresh = poll((until) => get("jobs", { limit: 10 }, until), 3, signal, show);
  show({});

  async function runNow({ name, consumer }) {
    if (
      await ask(
        `Run ${name} now?`,
        `A worker of ${consumer} runs it once, apart from its schedule.`,
        { verb: "Run" },
      )
    ) {
      await report(call("POST", runsOf(name)), `${name} is queued.`);
      refresh();
    }
  }

  function row(job) {
    const [last] = job.runs;
    const marks = job.runs
      .toReversed()
      .map((run) => h("i", { class: toneOf(run), title: `${moment(run.tick)}: ${run.status}` }));
    const cells = [
      button(job.name, () => showRuns(job.name), { class: "link" }),
      job.consumer,
      h(
        "span",
        h("code", job.schedule),
        h("span.note", ` ${job.tz}`, job.after.length > 0 && `, after ${job.after.join(", ")}`),
      ),
      job.scheduled ? when(job.next_tick) : state("warn", "no scheduler"),
      last
        ? h(
            "span",
            state(toneOf(last), last.status),
            " ",
            h("span.note", when(last.finished_at ?? last.created_at)),
          )
        : "never",
      h(
        "span.marks",
        { role: "img", "aria-label": job.runs.map((run) => run.status).join(", ") || "none" },
        last ? marks : "–",
      ),
      h(
        ".actions",
        button("Run now", () => runNow(job), {
          class: "small",
          "aria-label": `Run now: ${job.name}`,
        }),
      ),
    ];
    return { key: job.name, cells };
  }
}

function showRuns(name) {
  const [content, shown] = [h(".stack"), new AbortController()];
  const dialog = openDialog(
    "sheet",
    `Runs of ${name}`,
    h(
      "header.title",
      h("h2", name),
      button("Close", () => dialog.close()),
    ),
    content,
  );
  closed(dialog).then(() => shown.abort());
  const show = (result) =>
    render(
      content,
      polled(result, ({ runs }) =>
        runs.length
          ? h(".card", table("Runs", ["Tick", "Status", "Attempts", "Took"], runs.map(runRow)))
          : empty("No runs yet", "The first comes at its next tick."),
      ),
    );
  show({});
  poll((until) => get(runsOf(name), { limit: 50 }, until), 3, shown.signal, show);
}

function runRow(run) {
  const took =
    run.started_at &&
    run.finished_at &&
    (new Date(run.finished_at) - new Date(run.started_at)) / 1000;
  const cells = [
    run.event_id
      ? h("a", { href: address("#/trace", { event_id: run.event_id }) }, moment(run.tick))
      : moment(run.tick),
    h(
      "div",
      state(toneOf(run), run.manual ? `${run.status}, manual` : run.status),
      run.error && h("p.note", run.error),
    ),
    count(run.attempts),
    took == null ? "–" : span(took),
  ];
  return { key: run.tick, cells };
}
