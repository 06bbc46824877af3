from typing import Annotated

import typer

from fanline.cli.output import AsJson, Yes, confirm, note, print_json, print_table, progress, say
from fanline.cli.running import run_on_database
from fanline.dead_letters import current_user
from fanline.maintenance import events
from fanline.maintenance.events import Erasure, FoundEvent, Search
from fanline.maintenance.events.finding import MAX_PAGE
from fanline.postgres.database import Connection
from fanline.settings import Settings
from fanline.text import one_line

app = typer.Typer()

_NESTED = "A nested field is named by its whole path, such as --where customer.email=VALUE."
_TIME = "Such as 2h, or an ISO 8601 time."
Ids = Annotated[list[str] | None, typer.Option("--id", help="This event. May be repeated.")]
Key = Annotated[str | None, typer.Option(help="Events with this key.")]
Type = Annotated[str | None, typer.Option("--type", help="Events of this type.")]
Where = Annotated[
    list[str] | None,
    typer.Option(
        metavar="FIELD=VALUE", help="A field of the data, such as order.id=7. May be repeated."
    ),
]
Since = Annotated[str | None, typer.Option(help=f"Events that occurred from then on. {_TIME}")]
Until = Annotated[str | None, typer.Option(help=f"Events that occurred before then. {_TIME}")]


@app.command("list")
def list_(
    event_ids: Ids = None,
    key: Key = None,
    event_type: Type = None,
    where: Where = None,
    since: Since = None,
    until: Until = None,
    limit: Annotated[int, typer.Option(min=1, max=100_000, help="How many to show.")] = 50,
    as_json: AsJson = False,
) -> None:
    """Find events in the outbox, the log, the held events and the dead letters. Newest first."""
    search = Search.parse(event_ids or (), key, event_type, where or (), since, until)

    async def work(db: Connection) -> tuple[list[FoundEvent], bool]:
        found: dict[tuple[str, str], FoundEvent] = {}
        cursor = None
        with progress("Rows searched") as report:
            while True:
                page = await events.find(db, search, min(limit - len(found), MAX_PAGE), cursor)
                found |= {(each.stored_id, each.event_type): each for each in page.events}
                report(page.searched, page.total)
                if (cursor := page.cursor) is None or len(found) >= limit:
                    return list(found.values()), cursor is not None

    found, may_have_more = run_on_database(lambda _, db: work(db))
    found.sort(key=lambda each: each.occurred_at, reverse=True)
    if as_json:
        print_json(found)
    elif found:
        rows = [(e.event_id, e.event_type, e.key, e.occurred_at, e.source) for e in found]
        shown = 5 if any(each.source for each in found) else 4
        columns = ("event", "type", "key", "occurred", "source")
        print_table(columns[:shown], [row[:shown] for row in rows])
    else:
        say(_no_match(search))
    if may_have_more:
        note("There may be more. Raise --limit, or narrow the search.")


@app.command()
def erase(
    event_ids: Ids = None,
    key: Key = None,
    event_type: Type = None,
    where: Where = None,
    since: Since = None,
    until: Until = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would go.")] = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Remove the matching events' data from every table, for good. Unfinished ones never run."""
    search = Search.parse(event_ids or (), key, event_type, where or (), since, until)

    async def work(settings: Settings, db: Connection) -> Erasure:
        with progress("Rows searched") as report:
            plan = await events.plan_erasure(settings, db, search, report)
        if dry_run:
            return plan.shown
        if found := _what(plan.shown):
            if not plan.shown.events:
                note(_no_match(search))
            # Before anything changes, so that an interruption cannot keep it from being said.
            for line in (*_elsewhere(plan.shown), *plan.shown.incomplete):
                note(line)
            confirm(f"Erase {found}? This cannot be undone.", yes)
        with progress("Erasing") as report:
            return await events.erase(db, plan, actor=current_user(), report=report)

    erasure = run_on_database(work)
    if as_json:
        print_json(erasure)
    else:
        _print_erasure(erasure, search)
    if erasure.incomplete:
        raise typer.Exit(1)


def _no_match(search: Search) -> str:
    return "No event matches." + f" {_NESTED}" * bool(search.fields)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _what(erasure: Erasure) -> str:
    """Empty if there is nothing at all. Otherwise it begins with the events, even if 0."""
    types = ", ".join(f"{n:,} {one_line(name)}" for name, n in list(erasure.by_type.items())[:10])
    parts = [
        (erasure.notices, "on_dead notice", ""),
        (erasure.other_messages, "other message", " among the dead letters and orphans"),
        (erasure.resumed, "event", " of an unfinished erasure"),
        *((count, "mention", f" in {where}") for where, count in erasure.mentions.items()),
    ]
    others = [_counted(count, noun) + rest for count, noun, rest in parts if count]
    own = _counted(erasure.events, "event") + f" ({types})" * bool(types)
    return ", ".join([own, *others]) if erasure.events or others else ""


def _elsewhere(erasure: Erasure) -> list[str]:
    places = [
        f"The service {name} has received {n:,} of them" for name, n in erasure.services.items()
    ]
    places += [f"{n:,} came from {one_line(name)}" for name, n in erasure.sources.items()]
    return [f"{place}. Erase them there too." for place in places]


def _print_erasure(erasure: Erasure, search: Search) -> None:
    say(f"{'Would erase' if erasure.dry_run else 'Erased'} {_what(erasure) or '0 events'}.", "bold")
    if not erasure.events:
        say(_no_match(search), "yellow")
    for line in _elsewhere(erasure):
        say(line, "yellow")
    if erasure.follow_ups:
        caused = _counted(erasure.follow_ups, "other event")
        say(f"They caused {caused}, which the search does not match and this leaves.", "yellow")
    if erasure.keys_kept:
        say(f"This leaves {_counted(erasure.keys_kept, 'key')} that other events have.", "yellow")
    say("fanline cannot reach:")
    for each in erasure.out_of_reach:
        say(f"- {each}")
    for reason in erasure.incomplete:
        say(f"This is incomplete, so run it again. {reason}", "red")
