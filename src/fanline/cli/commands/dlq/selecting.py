"""What the dlq commands share: the options that pick letters, and archiving first."""

import inspect
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

import typer

from fanline.cli.output import note, progress
from fanline.errors import FanlineError, UsageError

if TYPE_CHECKING:
    from fanline.dead_letters import Selection
    from fanline.dead_letters.actions import Skipping
    from fanline.dead_letters.selection import State
    from fanline.postgres.database import Connection
    from fanline.settings import Settings


def _filter(name: str, text: str) -> Any:
    return typer.Option(name, help=text, rich_help_panel="Which letters", show_default=False)


StateOption = Annotated[
    Literal["open", "replayed", "discarded", "done", "resolved", "any"] | None,
    _filter("--state", "Letters in this state."),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would happen, and stop.")]
Note = Annotated[str, typer.Option("--note", help="Why, for the record.", show_default=False)]


class Chosen(NamedTuple):
    settings: "Settings"
    db: "Connection"
    selection: "Selection"


@dataclass(frozen=True)
class Picks:
    """Its fields are the options of each command that is marked with `picking`."""

    ids: Annotated[
        list[str] | None, typer.Argument(help="Letters' ids, or event ids.", show_default=False)
    ] = None
    consumer: Annotated[str | None, _filter("--consumer", "Of this consumer.")] = None
    event_type: Annotated[str | None, _filter("--type", "Of this event type.")] = None
    event: Annotated[str | None, _filter("--event", "Of this event id.")] = None
    reason: Annotated[str | None, _filter("--reason", "Such as exhausted or permanent.")] = None
    error: Annotated[str | None, _filter("--error", "With this in the error's type or text.")] = (
        None
    )
    group: Annotated[str | None, _filter("--group", "In this group of `dlq groups`.")] = None
    since: Annotated[str | None, _filter("--since", "Died since: 2h, or an ISO time.")] = None
    until: Annotated[str | None, _filter("--until", "Died before: 2h, or an ISO time.")] = None
    everything: Annotated[bool, _filter("--all", "All of them.")] = False

    @asynccontextmanager
    async def chosen(
        self, state: "State | None" = None, *, required: bool = False
    ) -> AsyncIterator[Chosen]:
        """Without a state: open letters, or in any state those that are named by id.

        `required` is for a change. Its selection is pinned, so it touches only what it counts.
        """
        from fanline.dead_letters import Selection, moment, pinned, require_known

        names = self.ids or []
        numbers = {name for name in names if name.isascii() and name.isdigit() and len(name) < 19}
        events = [name for name in names if name not in numbers]
        events += [] if self.event is None else [self.event]
        selection = Selection(
            ids=tuple(sorted(map(int, numbers))),
            event_ids=tuple(events),
            consumer=self.consumer,
            event_type=self.event_type,
            reason=self.reason,
            error=self.error,
            group=self.group,
            since=None if self.since is None else moment(self.since),
            until=None if self.until is None else moment(self.until),
            state=state or ("any" if names or events else "open"),
        )
        if required and not (selection.is_narrowed or self.everything):
            raise UsageError("Say which letters: give ids, a filter such as --consumer, or --all.")
        async with caught_up() as (settings, db):
            await require_known(db, selection)
            if required:
                selection = await pinned(db, selection)
            yield Chosen(settings, db, selection)


def picking(command: Callable[..., Coroutine[Any, Any, None]]) -> Callable[..., None]:
    """Makes a command of a coroutine, with the fields of `Picks` in its first parameter's place."""
    shared = inspect.signature(Picks).parameters
    _, *own = inspect.signature(command).parameters.values()

    def called(**given: Any) -> None:
        from fanline.cli.running import run

        run(command(Picks(**{name: given.pop(name) for name in shared}), **given))

    parameters = [*shared.values(), *own]
    called.__doc__ = command.__doc__
    called.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    called.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return called


@asynccontextmanager
async def caught_up() -> AsyncIterator[tuple["Settings", "Connection"]]:
    from fanline.dead_letters import catch_up
    from fanline.processes.environment import load_settings, migrated_database

    settings = load_settings()
    async with migrated_database(settings) as db:
        try:
            with progress("Archiving") as report:
                await catch_up(settings, db, report)
        except FanlineError as error:
            note(f"Going on with the letters that are archived already. {error}")
        yield settings, db


def letters(number: int) -> str:
    return f"{number:,} letter{'' if number == 1 else 's'}"


def note_skips(result: "Skipping") -> None:
    for skip in result.skips:
        ids = ", ".join(map(str, skip.ids)) + (", …" if skip.count > len(skip.ids) else "")
        note(f"Skipped {letters(skip.count)} ({ids}): {skip.why}")
