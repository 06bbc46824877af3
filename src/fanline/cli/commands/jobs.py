import sys
from typing import Annotated, Any

import msgspec
import typer

from fanline.cli.output import AsJson, Yes, confirm, note, print_json, print_table, say
from fanline.cli.running import load_app, run
from fanline.dead_letters import current_user
from fanline.durations import to_seconds
from fanline.errors import FanlineError, UsageError
from fanline.jobs import manual
from fanline.jobs.explaining import Advice, advice_for, explained, explained_runs, run_command
from fanline.jobs.graph import job_graph
from fanline.jobs.scheduler import declare_owners, learn_of_deaths
from fanline.maintenance.housekeeping import with_housekeeping
from fanline.processes.environment import load_settings, migrated_database
from fanline.store.jobs import Run
from fanline.text import one_line

app = typer.Typer()


@app.command("list")
def list_jobs(
    name: Annotated[str | None, typer.Argument(help="List this job's runs instead.")] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, max=1000, help="Runs for each job: 5, or 20 with a name.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the jobs with their next ticks and recent runs."""
    settings = load_settings()
    graph = job_graph(with_housekeeping(settings, load_app(settings)).values())

    async def read() -> list[Any]:
        async with migrated_database(settings) as db:
            await learn_of_deaths(settings, db)
            if name is None:
                return await manual.summaries(db, graph, recent=limit or 5)
            return await explained_runs(
                db, (await manual.find_job(db, graph, name)).name, limit=limit or 20
            )

    (print_json if as_json else _print_runs if name else _print_jobs)(run(read()))


@app.command("run")
def run_job(
    name: Annotated[str, typer.Argument(help="A job that `fanline jobs list` shows.")],
    tick: Annotated[
        str | None,
        typer.Option(help="Make it the run of this time (ISO 8601), which happens only once."),
    ] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Exit with the job's result.")] = False,
    timeout: Annotated[
        str | None, typer.Option(help="Stop waiting after this long, such as 90s or 10m.")
    ] = None,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Run a job now. Its consumer's worker and a relay do the work."""
    seconds = None if timeout is None else _seconds(timeout, wait)
    wanted = None if tick is None else manual.parse_tick(tick)
    settings = load_settings()
    consumers = with_housekeeping(settings, load_app(settings))

    graph = job_graph(consumers.values())

    async def look() -> Advice | None:
        async with migrated_database(settings) as db:
            await learn_of_deaths(settings, db)
            return await advice_for(db, await manual.find_job(db, graph, name))

    async def request() -> Run:
        async with migrated_database(settings) as db:
            job = await manual.find_job(db, graph, name)
            await declare_owners(settings, consumers, {job.consumer} & set(consumers))
            begun = await manual.request_run(settings, db, job, wanted, actor=current_user())
        ended = await manual.wait_for(settings, consumers, begun, seconds, note) if wait else begun
        async with migrated_database(settings) as db:
            return (await explained(db, [ended]))[0]

    if advice := None if wanted else run(look()):
        note(f"{advice.message} To replay the failed run: `{advice.command}`.")
        is_asked = sys.stdin.isatty() and not yes
        if advice.kind == "held":
            confirm(f"Run {name} all the same?", not is_asked)
        elif is_asked and typer.confirm("Replay it, in place of a new run?", True, err=True):
            wanted, advice = advice.tick, None
    result = run(request())
    if as_json:
        print_json(vars(result) | {"advice": advice})
    subject = f"The run of {result.job} at {result.tick:%Y-%m-%dT%H:%M:%SZ}"
    if result.status == "failed":
        remedy = f"To replay it, run `{run_command(name, result.tick)}`."
        raise FanlineError(f"{subject} failed: {result.error}\n{remedy}")
    if result.under_way and wait:
        raise FanlineError(f"{subject} is still {result.status} after {seconds:g} s. It goes on.")
    if not result.under_way and result.status != "succeeded":
        raise FanlineError(f"{subject} is {result.status}. {result.error}")
    if not as_json:
        say(f"{subject} {'is ' * result.under_way}{result.status}.")
        if result.result is not None:
            say(f"Its result: {_result(result)}")


def _seconds(timeout: str, wait: bool) -> float:
    if not wait:
        raise UsageError("--timeout limits the waiting, so add --wait.")
    try:
        return to_seconds(timeout + "s" if timeout[-1:].isdigit() else timeout)
    except ValueError as error:
        raise UsageError(f"--timeout: {error}") from None


def _print_jobs(jobs: list[manual.Summary]) -> None:
    columns = ["job", "consumer", "schedule", "after", "next tick", "last tick", "recent runs"]
    print_table(columns, map(_job_row, jobs))
    for job in jobs:
        if job.runs and job.runs[0].why:
            note(f"{job.name} is {job.runs[0].status}. {job.runs[0].why}")
        if job.advice and job.advice.kind == "failed":
            note(f"{job.name} has a failed run. To replay it: `{job.advice.command}`.")
    if idle := [job.name for job in jobs if job.next_tick and not job.scheduled]:
        note(f"No scheduler has {', '.join(idle)}. Run `fanline scheduler`.")


def _job_row(job: manual.Summary) -> list[object]:
    when = job.schedule if job.tz == "UTC" else f"{job.schedule} ({job.tz})"
    last = job.runs[0].tick if job.runs else None
    after, recent = ", ".join(job.after), ", ".join(each.status for each in job.runs)
    return [job.name, job.consumer, when, after, job.next_tick, last, recent]


def _print_runs(listed: list[Run]) -> None:
    if not listed:
        say("It has no runs.")
        return
    times = ("started", "finished", "missed since")
    columns = ["tick", "status", "attempts", "steps", *times, "result", "error"]
    print_table(columns, map(_run_row, listed))
    for each in listed:
        if each.why:
            note(f"The run at {each.tick:%Y-%m-%dT%H:%M:%SZ} is {each.status}. {each.why}")
        if each.status == "failed":
            note(f"To replay a failed run: `{run_command(each.stored_name, each.tick)}`.")


def _run_row(run: Run) -> list[object]:
    status = f"{run.status} (manual)" if run.manual else run.status
    times = (run.started_at, run.finished_at, run.missed_since)
    return [run.tick, status, run.attempts, run.step + 1, *times, _result(run), run.error]


def _result(run: Run) -> str | None:
    return None if run.result is None else one_line(msgspec.json.encode(run.result).decode())
