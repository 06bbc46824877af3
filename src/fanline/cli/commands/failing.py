from collections.abc import Awaitable, Callable
from dataclasses import replace
from datetime import UTC, datetime
from typing import Annotated

import typer

from fanline.cli.drawing import span
from fanline.cli.output import AsJson, Yes, confirm, note, print_json, print_table, progress, say
from fanline.cli.running import run_on_database
from fanline.dead_letters import current_user, moment
from fanline.errors import FanlineError
from fanline.maintenance import failing
from fanline.maintenance.failing import Choice, Failing, Outcome
from fanline.maintenance.failing.listing import State
from fanline.postgres.database import Connection
from fanline.text import one_line

app = typer.Typer()


Ids = Annotated[
    list[str] | None,
    typer.Argument(help="Only these events, in every consumer unless --consumer is given."),
]
Consumer = Annotated[str | None, typer.Option(help="Only this consumer's.")]
Group = Annotated[str | None, typer.Option(help="Only this group of `failing list`.")]
InState = Annotated[State | None, typer.Option(help="Only events in this state.")]
AsOf = Annotated[
    str | None, typer.Option(help="The `as_of` of a list or a dry run: only the events it showed.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only show what it would do.")]


@app.command("list")
def list_(
    consumer: Consumer = None,
    limit: Annotated[int, typer.Option(min=1, max=1000, help="How many groups to show.")] = 50,
    as_json: AsJson = False,
) -> None:
    """Show what is retrying, parked and held by its cause, and what else is waiting."""
    found = run_on_database(lambda settings, db: failing.failing(settings, db, consumer, limit))
    (print_json if as_json else _print_failing)(found)


@app.command()
def retry(
    event_ids: Ids = None,
    group: Group = None,
    consumer: Consumer = None,
    state: InState = None,
    as_of: AsOf = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Run their next try now. It spends no extra attempt, and keeps each key's order."""
    choice = _choice(event_ids, group, consumer, state, as_of)
    _act(failing.retry_now, ("Retry", "Retried"), choice, dry_run, yes, as_json)


@app.command("give-up")
def give_up(
    event_ids: Ids = None,
    group: Group = None,
    consumer: Consumer = None,
    state: InState = None,
    as_of: AsOf = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Make them dead letters now, which `fanline dlq` can replay or discard."""
    choice = _choice(event_ids, group, consumer, state, as_of)
    _act(failing.give_up, ("Give up on", "Gave up on"), choice, dry_run, yes, as_json)


def _choice(
    ids: list[str] | None,
    group: str | None,
    consumer: str | None,
    state: State | None,
    as_of: str | None,
) -> Choice:
    return Choice(
        as_of=None if as_of is None else moment(as_of),
        group=group,
        consumer=consumer,
        state=state,
        event_ids=tuple(ids or ()),
    )


def _act(
    action: Callable[..., Awaitable[Outcome]],
    verbs: tuple[str, str],
    choice: Choice,
    dry_run: bool,
    yes: bool,
    as_json: bool,
) -> None:
    async def run(db: Connection, which: Choice, dry: bool) -> Outcome:
        with progress("Events") as report:
            return await action(db, which, actor=current_user(), dry_run=dry, report=report)

    async def work(db: Connection) -> Outcome:
        if yes or dry_run:
            return await run(db, choice, dry_run)
        if not (shown := await run(db, choice, True)).changed:
            return shown
        if shown.unmatched_ids:
            note(_unmatched(shown))
        confirm(f"{verbs[0]} {_counted(shown)}?{_released(shown)}", yes)
        return await run(db, replace(choice, as_of=shown.as_of), False)

    outcome = run_on_database(lambda _, db: work(db))
    if as_json:
        print_json(outcome)
    elif not outcome.matched:
        if not outcome.unmatched_ids:
            say("No such event is retrying, parked or held. See `fanline failing list`.")
    else:
        say(f"{f'Would {verbs[0].lower()}' if dry_run else verbs[1]} {_counted(outcome)}.")
        if outcome.released:
            say(_released(outcome).strip(), "yellow")
        for skip in outcome.skips:
            say(f"Left {skip.count:,}, such as {one_line(skip.event_ids[0], 140)}. {skip.why}")
    for name in () if as_json else outcome.paused:
        resume = f"`fanline consumers resume {name}`"
        say(f"{name} is paused, so nothing runs until you resume it: {resume}.", "yellow")
    if outcome.unmatched_ids:
        raise FanlineError(_unmatched(outcome))


def _unmatched(outcome: Outcome) -> str:
    ids = ", ".join(one_line(each, 140) for each in outcome.unmatched_ids)
    return f"Nothing that is retrying, parked or held matches {ids}. See `fanline failing list`."


def _counted(outcome: Outcome) -> str:
    each = ", ".join(f"{count:,} of {name}" for name, count in outcome.by_consumer.items())
    return f"{outcome.changed:,} event{'s' * (outcome.changed != 1)}" + f" ({each})" * bool(each)


def _released(outcome: Outcome) -> str:
    others = f"{outcome.released:,} other held event{'s' * (outcome.released != 1)}"
    return f" Ending a Retry-After releases up to {others} too." * bool(outcome.released)


def _print_failing(found: Failing) -> None:
    if found.groups:
        rows = [
            (g.group, g.consumer, g.state, g.count, _ago(g.since), _next_try(g.next_try_at),
             g.label, g.example_ids[0] if g.example_ids else None)
            for g in found.groups
        ]  # fmt: skip
        columns = "group", "consumer", "state", "events", "for", "next try", "cause", "such as"
        print_table(columns, rows)
    else:
        say("No event is retrying, parked or held.")
    if found.more_groups:
        note(f"There are {found.more_groups:,} smaller groups. Raise --limit.")
    for lanes in found.lanes:
        say(lanes.remark, "yellow")
    if found.keys:
        say(f"\nHeld keys: {found.keys_held:,}", "bold")
        keys = [(k.consumer, k.key, k.events, k.blocker, k.why) for k in found.keys]
        print_table(("consumer", "key", "events", "behind the event", "which"), keys)
    if found.limits:
        say("\nLimits", "bold")
        lines = [
            (each.consumer, each.handler, each.per, each.waiting, each.held_by, each.paused_until)
            for each in found.limits
        ]
        print_table(("consumer", "handler", "per", "waiting", "held by", "paused until"), lines)
    if found.timers:
        say(f"\nPending timers: {found.timers_pending:,}", "bold")
        timers = [(each.timer, each.due_at, each.event_type) for each in found.timers]
        print_table(("timer", "due", "type"), timers)
    if found.subscribers or found.sources:
        say("\nOther services", "bold")
        ways: list[tuple[str, int, str, str]] = [
            (f"to {s.name}", s.waiting, s.state, s.remark) for s in found.subscribers
        ]
        ways += [(f"from {s.name}", s.waiting or 0, s.state, s.remark) for s in found.sources]
        print_table(("way", "events", "state", "remark"), ways)


def _ago(at: datetime) -> str:
    return span(max((datetime.now(UTC) - at).total_seconds(), 0))


def _next_try(at: datetime | None) -> str:
    if at is None:
        return ""
    seconds = (at - datetime.now(UTC)).total_seconds()
    return f"in {span(seconds)}" if seconds > 0 else "due"
