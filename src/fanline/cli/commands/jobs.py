from typing import TYPE_CHECKING, Annotated

import typer

from fanline.cli.output import AsJson, note, print_json, print_table, say
from fanline.errors import FanlineError, UsageError

if TYPE_CHECKING:
    from fanline.jobs.scheduling.history import JobSummary, Run

app = typer.Typer(name="jobs", help="Scheduled jobs and their runs.", no_args_is_help=True)


@app.command("list")
def list_jobs(
    name: Annotated[str | None, typer.Argument(help="List this job's runs instead.")] = None,
    limit: Annotated[
        int | None,
        typer.Option(min=1, max=1000, help="Runs for each job: 5, or 20 with a name."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the jobs with their next ticks and recent runs."""
    from fanline.app import load_consumers
    from fanline.cli.running import run
    from fanline.jobs.scheduling import history
    from fanline.jobs.scheduling.deaths import learn_of_deaths
    from fanline.jobs.scheduling.graph import job_graph
    from fanline.jobs.scheduling.manual import find_job
    from fanline.maintenance.housekeeping import with_housekeeping
    from fanline.processes.environment import load_settings, migrated_database

    settings = load_settings()
    graph = job_graph(with_housekeeping(settings, load_consumers(settings.app)).values())

    async def show() -> None:
        async with migrated_database(settings) as db:
            await learn_of_deaths(settings, db)
            if name is None:
                jobs = await history.summaries(db, graph, recent=limit or 5)
                (print_json if as_json else _print_jobs)(jobs)
            else:
                job = await find_job(db, graph, name)
                runs = await history.runs(db, job.name, limit=limit or 20)
                (print_json if as_json else _print_runs)(runs)

    run(show())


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
    as_json: AsJson = False,
) -> None:
    """Run a job now. Its consumer's worker and a relay do the work."""
    from fanline.app import load_consumers
    from fanline.cli.running import run
    from fanline.dead_letters import current_user
    from fanline.jobs.scheduling import manual
    from fanline.jobs.scheduling.graph import job_graph
    from fanline.jobs.scheduling.scheduler import declare_owners
    from fanline.maintenance.housekeeping import with_housekeeping
    from fanline.processes.environment import load_settings, migrated_database

    seconds = _seconds(timeout, wait)
    wanted = None if tick is None else manual.parse_tick(tick)
    settings = load_settings()
    consumers = with_housekeeping(settings, load_consumers(settings.app))
    graph = job_graph(consumers.values())

    async def request() -> "Run":
        async with migrated_database(settings) as db:
            job = await manual.find_job(db, graph, name)
            await declare_owners(settings, consumers, {job.consumer} & set(consumers))
            begun = await manual.request_run(settings, db, job, wanted, actor=current_user())
        return await manual.wait_for(settings, consumers, begun, seconds, note) if wait else begun

    result = run(request())
    if as_json:
        print_json(result)
    subject = f"The run of {result.job} at {result.tick:%Y-%m-%dT%H:%M:%SZ}"
    if result.status == "succeeded" or (result.under_way and not wait):
        if not as_json:
            say(f"{subject} {'is ' * result.under_way}{result.status}.")
    elif result.under_way:
        raise FanlineError(f"{subject} is still {result.status} after {seconds:g} s. It goes on.")
    else:
        raise FanlineError(f"{subject} {_failure(result, name)}")


def _seconds(timeout: str | None, wait: bool) -> float | None:
    from fanline.durations import to_seconds

    if timeout is None:
        return None
    if not wait:
        raise UsageError("--timeout limits the waiting, so add --wait.")
    try:
        return to_seconds(timeout + "s" if timeout[-1:].isdigit() else timeout)
    except ValueError as error:
        raise UsageError(f"--timeout: {error}") from None


def _failure(run: "Run", name: str) -> str:
    if run.status == "failed":
        return (
            f"failed: {run.error}\nTo replay it, run `fanline jobs run {name} --tick "
            f"{run.tick:%Y-%m-%dT%H:%M:%SZ}`."
        )
    return f"is {run.status}. {run.error}"


def _print_jobs(jobs: list["JobSummary"]) -> None:
    print_table(
        ["job", "consumer", "schedule", "after", "next tick", "last tick", "recent runs"],
        [
            [
                job.name,
                job.consumer,
                job.schedule if job.tz == "UTC" else f"{job.schedule} ({job.tz})",
                ", ".join(job.after),
                job.next_tick,
                job.runs[0].tick if job.runs else None,
                ", ".join(run.status for run in job.runs),
            ]
            for job in jobs
        ],
    )
    if idle := [job.name for job in jobs if job.next_tick and not job.scheduled]:
        note(f"No scheduler has {', '.join(idle)}. Run `fanline scheduler`.")


def _print_runs(runs: list["Run"]) -> None:
    if not runs:
        say("It has no runs.")
        return
    print_table(
        ["tick", "status", "attempts", "steps", "started", "finished", "missed since", "error"],
        [
            [
                run.tick,
                f"{run.status} (manual)" if run.manual else run.status,
                run.attempts,
                run.step + 1,
                run.started_at,
                run.finished_at,
                run.missed_since,
                run.error,
            ]
            for run in runs
        ],
    )
