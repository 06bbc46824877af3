"""Turns a request's parameters into the dead letters that it is about."""

import asyncio
from contextlib import suppress
from datetime import datetime
from typing import Annotated

from fastapi import Path
from pydantic import Field

from fanline import dead_letters
from fanline.dead_letters import Letter, Selection, moment
from fanline.dead_letters.selection import State, settled_at
from fanline.errors import FanlineError, UsageError
from fanline.producers.ids import MAX_ID
from fanline.web.admin.calls import AdminCall, Parameters
from fanline.web.routing import Problem

_ARCHIVE_SECONDS = 3
# RFC 3339's other spelling of UTC. By it, `until` tells an answer's `at` from a time of death.
_AT_ZONE = "-00:00"

LetterId = Annotated[int, Path(ge=0, le=MAX_ID)]


class Filters(Parameters):
    id: list[int] = Field([], description="May be repeated.")
    event_id: list[str] = Field([], description="May be repeated.")
    consumer: str | None = None
    task_type: str | None = Field(None, description="Another name for `consumer`.")
    event_type: str | None = None
    reason: str | None = None
    error: str | None = Field(None, description="Part of the error's type or text, in any case.")
    group: str | None = None
    since: str | None = Field(None, description="Such as 2h, or an ISO 8601 time.")
    until: str | None = Field(None, description="Such as 2h, or an ISO 8601 time.")
    as_of: str | None = Field(
        None, description="An earlier answer's `at`: only the letters that it counted."
    )

    @property
    def counted_at(self) -> datetime | None:
        given = self.until if self.as_of is None and self._until_is_at else self.as_of
        return None if given is None else moment(given)

    @property
    def _until_is_at(self) -> bool:
        return self.until is not None and self.until.endswith(_AT_ZONE)

    async def pinned(self, call: AdminCall, state: State | None = None) -> Selection:
        """Archives first. No letter can join the selection afterwards."""
        self.selection(state)  # A wrong filter is refused before any work.
        await archive_first(call)
        return self.selection(state, self.counted_at or await settled_at(call.db))

    def selection(self, state: State | None = None, as_of: datetime | None = None) -> Selection:
        """Without a state: open letters, or in any state those that are named."""
        if len({self.consumer, self.task_type} - {None}) > 1:
            raise UsageError("`task_type` is another name for `consumer`. Give only one.")
        # A time such as 2h counts back from `as_of`, or it would take in more as time passes.
        as_of = as_of or self.counted_at
        return Selection(
            ids=tuple(self.id),
            event_ids=tuple(self.event_id),
            consumer=self.task_type if self.consumer is None else self.consumer,
            event_type=self.event_type,
            reason=self.reason,
            error=self.error,
            group=self.group,
            since=None if self.since is None else moment(self.since, as_of),
            until=None if self.until is None or self._until_is_at else moment(self.until, as_of),
            as_of=as_of,
            state=state or ("any" if self.id or self.event_id else "open"),
        )


def at_of(selection: Selection) -> str:
    """The `at` of an answer that has counted this pinned selection."""
    return f"{selection.as_of:%Y-%m-%dT%H:%M:%S.%f}{_AT_ZONE}"


async def archive_first(call: AdminCall) -> None:
    """Takes in what is still in the broker's queue, for as long as a caller can wait for it."""
    with suppress(FanlineError, TimeoutError):
        async with asyncio.timeout(_ARCHIVE_SECONDS):
            await dead_letters.catch_up(call.settings, call.db)


async def find_letter(call: AdminCall, letter_id: int) -> Letter:
    if found := await dead_letters.page(call.db, only(letter_id), limit=1):
        return found[0]
    raise no_such_letter(letter_id)


def only(letter_id: int) -> Selection:
    return Selection(ids=(letter_id,), state="any")


def no_such_letter(letter_id: int) -> Problem:
    return Problem(404, f"There is no dead letter {letter_id}. It may have been purged.")
