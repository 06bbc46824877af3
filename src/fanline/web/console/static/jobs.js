// Scheduled jobs, their recent runs, and a way to run one now.

import { call, get } from "./api.js";
import { askAfter, closed, openSheet, report, sheetFor } from "./dialogs.js";
import { h, render } from "./dom.js";
import { address, counted, moment, span, stamp } from "./format.js";
import { button, empty, facts, heading, polled, sentence, state, table, when } from "./parts.js";
import { hereWith } from "./place.js";
import { poll } from "./polling.js";

const TONES = { succeeded: "good", failed: "bad", retrying: "warn", held: "warn" };
const COLUMNS = ["Job", "Consumer", "Schedule", "Next", "Last run", "Recent"];
const toneOf = (run) => TONES[run.status] ?? "idle";
const runsOf = (name) => `jobs/${encodeURIComponent(name)}/runs`;

export function jobsPage(root, { signal, onMove }) {
  const content = h(".stack");
  root.append(heading("Jobs", "What runs on a schedule, and how its latest runs went."), content);
  const nothing = () =>
    empty("No jobs yet", "They appear once ", h("code", "fanline scheduler"), " has run.");
  const columns = [...COLUMNS, h("span.unseen", "Actions")];
  const list = ({ jobs }) =>
    h(".card", jobs.length ? table("Jobs", columns, jobs.map(row)) : nothing());
  const show = (result) => render(content, polled(result, list));
  const refresh = poll((until) => get("jobs", { limit: 10 }, until), 3, signal, show);
  show({});
  onMove(sheetFor("job", showRuns));

  function row(job) {
    const [last] = job.runs;
    const statuses = [...Map.groupBy(job.runs, (run) => run.status)];
    const cells = [
      h("a.lead", { href: hereWith({ job: job.name }) }, job.name),
      job.consumer,
      h(
        "div",
        h("code", job.schedule),
        h("p.note", job.tz, job.after.length > 0 && `, after ${job.after.join(", ")}`),
      ),
      job.scheduled ? when(job.next_tick) : state("warn", "no scheduler"),
      last
        ? h(
            ".wide",
            state(toneOf(last), last.status),
            " ",
            h("span.note", when(last.finished_at ?? last.created_at)),
            h("p.note.clamped", last.why ? sentence(last.why) : last.error),
          )
        : "never",
      last
        ? h(
            "div",
            h(
              "span.marks",
              job.runs.toReversed().map((run) => h("i", { class: toneOf(run) })),
            ),
            h("p.note", statuses.map(([name, runs]) => `${runs.length} ${name}`).join(", ")),
          )
        : "–",
      h(
        ".actions",
        button("Run now", () => runNow(job).then(refresh), {
          class: "small",
          "aria-label": `Run now: ${job.name}`,
        }),
      ),
    ];
    return { key: job.name, cells };
  }
}

/** A new run mends no failed tick. Where there is one, the question offers its replay first. */
async function runNow({ name, consumer }) {
  let advice;
  async function look(signal) {
    ({ advice } = await get(runsOf(name), { limit: 1 }, signal));
    return {
      question: `Run ${name} now?`,
      touched:
        advice && h("p.notice.warn", advice.message.replace(advice.tick, stamp(advice.tick))),
      consequence: `A worker of ${consumer} runs it once, apart from its schedule.`,
      instead: advice && `Replay ${advice.job} of ${stamp(advice.tick)}`,
    };
  }
  const answers = await askAfter(`Run ${name} now?`, look, { verb: "Run" });
  if (!answers) return;
  const [job, tick] = answers.instead ? [advice.job, advice.tick] : [name];
  await report(call("POST", runsOf(job), { query: { tick } }), ({ status, why }) => [
    `${job} is ${status}. ${why ?? ""}`,
    { failed: "bad", held: "warn" }[status] ?? "good",
  ]);
}

function showRuns(name) {
  const [content, shown] = [h(".stack"), new AbortController()];
  const dialog = openSheet(`Runs of ${name}`, content);
  closed(dialog).then(() => shown.abort());
  const list = ({ runs }) =>
    runs.length
      ? h("ol.runs", runs.map(runItem))
      : empty("No runs yet", "The first comes at its next tick.");
  const show = (result) => render(content, polled(result, list));
  show({});
  poll((until) => get(runsOf(name), { limit: 50 }, until), 3, shown.signal, show);
  return dialog;
}

function runItem(run) {
  const { tick, event_id, started_at, finished_at, result, why, error } = run;
  const took = started_at && finished_at && (new Date(finished_at) - new Date(started_at)) / 1000;
  return h(
    "li.part",
    { "data-key": tick },
    h(
      "header",
      event_id
        ? h("a.lead", { href: address("#/trace", { event_id }) }, moment(tick))
        : h("b", moment(tick)),
      state(toneOf(run), run.manual ? `${run.status}, manual` : run.status),
    ),
    why && h("p", sentence(why)),
    error && !why?.includes(error) && h("p.reason", error),
    facts({
      Started: started_at && stamp(started_at),
      Finished: finished_at && stamp(finished_at),
      Took: took == null ? null : span(took),
      Tried: run.attempts ? counted(run.attempts, "time") : null,
      Result: result == null ? null : h("code", JSON.stringify(result)),
    }),
  );
}
