"""What the dlq commands share: their common options, and archiving first."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Annotated, Any

import typer

from fanline.cli.output import AsJson, Yes, note, progress
from fanline.cli.running import run_on_database
from fanline.dead_letters import catch_up, current_user
from fanline.dead_letters.selection import Selection, Skipping, State, pinned, require_known
from fanline.errors import FanlineError, UsageError
from fanline.postgres.database import Connection
from fanline.settings import Settings
from fanline.store.dead_letter_actions import ActionOptions


def _filter(name: str, text: str) -> Any:
    return typer.Option(name, help=text, rich_help_panel="Which letters")


StateOption = Annotated[State | None, _filter("--state", "Letters in this state.")]


@dataclass
class Call:
    """One call of a command: its connection, and the options that all commands have."""

    settings: Settings = field(init=False)
    db: Connection = field(init=False)
    ids: Annotated[list[str] | None, typer.Argument(help="Letters' ids, or event ids.")] = None
    consumer: Annotated[str | None, _filter("--consumer", "Of this consumer.")] = None
    event_type: Annotated[str | None, _filter("--type", "Of this event type or task.")] = None
    source: Annotated[str | None, _filter("--source", "A service, an exchange or a queue.")] = None
    event: Annotated[str | None, _filter("--event", "Of this event id.")] = None
    reason: Annotated[str | None, _filter("--reason", "Such as exhausted or permanent.")] = None
    error: Annotated[str | None, _filter("--error", "Part of the error's type or text.")] = None
    group: Annotated[str | None, _filter("--group", "In this group of `dlq groups`.")] = None
    since: Annotated[str | None, _filter("--since", "Died since: 2h, or an ISO time.")] = None
    until: Annotated[str | None, _filter("--until", "Died before: 2h, or an ISO time.")] = None
    everything: Annotated[bool, _filter("--all", "All of them.")] = False
    as_json: AsJson = False

    async def select(self, state: State | None = None, *, required: bool = False) -> Selection:
        """Archives first. With `required` the user must say which letters."""
        names = self.ids or []
        numbers = {name for name in names if name.isascii() and name.isdigit() and len(name) < 19}
        events = [name for name in names if name not in numbers]
        events += [] if self.event is None else [self.event]
        ids = tuple(sorted(map(int, numbers)))
        selection = Selection.parse(state, vars(self), ids=ids, event_ids=tuple(events))
        if required and not (selection.is_narrowed or self.everything):
            raise UsageError("Say which letters: give ids, a filter such as --consumer, or --all.")
        await archive_first(self.settings, self.db)
        await require_known(self.db, selection)
        return selection


@dataclass
class Change(Call):
    """A call that changes letters."""

    why: Annotated[str, typer.Option("--note", help="Why, for the record.")] = ""
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would happen.")] = False
    yes: Yes = False

    @property
    def options(self) -> ActionOptions:
        return {"actor": current_user(), "note": self.why, "dry_run": self.dry_run}

    async def pin(self, state: State | None = None) -> Selection:
        """The change will touch only the letters that match now."""
        return await pinned(self.db, await self.select(state, required=True))


def with_call(command: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Makes a command of a coroutine. The fields of its first parameter's class become options."""
    first, *own = inspect.signature(command).parameters.values()
    shared = inspect.signature(first.annotation).parameters

    def called(**given: Any) -> None:
        call = first.annotation(**{name: given.pop(name) for name in shared})

        async def connected(settings: Settings, db: Connection) -> None:
            call.settings, call.db = settings, db
            await command(call, **given)

        run_on_database(connected)

    parameters = [*own, *shared.values()]
    called.__doc__ = command.__doc__
    called.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    called.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return called


async def archive_first(settings: Settings, db: Connection) -> None:
    try:
        with progress("Archiving") as report:
            await catch_up(settings, db, report)
    except FanlineError as error:
        note(f"Going on with the letters that are archived already. {error}")


def letters(number: int) -> str:
    return f"{number:,} letter{'' if number == 1 else 's'}"


def note_skips(result: Skipping) -> None:
    for skip in result.skips:
        ids = ", ".join(map(str, skip.ids)) + (", …" if skip.count > len(skip.ids) else "")
        note(f"Skipped {letters(skip.count)} ({ids}): {skip.why}")
