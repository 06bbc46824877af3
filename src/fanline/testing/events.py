"""Events that a test makes up, and those that its code has emitted."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import msgspec
from uuid_utils import uuid7

from fanline.event import Event, check_event_type
from fanline.headers import checked, of_the_app
from fanline.postgres import drivers
from fanline.sources import Exchange, Source

_OUTBOX = """
    SELECT event_id, event_type, payload::text, target, vip, available_at, headers::text, key, timer
    FROM fanline.outbox ORDER BY id
"""


@dataclass(frozen=True)
class Emitted:
    event_id: str
    event_type: str
    data: Any
    """As JSON gives it back."""
    target: str | None
    vip: bool
    available_at: datetime
    headers: dict[str, str] = field(default_factory=dict)
    key: str | None = None
    timer: str | None = None

    def as_event(self) -> Event:
        """To run a handler on."""
        return make_event(
            self.event_type,
            self.data,
            event_id=self.event_id,
            vip=self.vip,
            headers=self.headers,
            key=self.key,
        )


def make_event(
    event_type: str,
    data: object,
    *,
    event_id: str | None = None,
    occurred_at: datetime | None = None,
    attempt: int = 1,
    vip: bool = False,
    headers: dict[str, str] | None = None,
    key: str | None = None,
    source: str | Exchange | None = None,
) -> Event:
    """`data` is whatever `emit` takes."""
    check_event_type(event_type)
    when = occurred_at or datetime.now(UTC)
    return Event(
        event_id or str(uuid7()),
        event_type,
        when,
        data,
        attempt,
        vip,
        headers=checked(headers or {}),
        key=key,
        source=None if source is None else Source.of(source).name,
    )


def emitted(db: object) -> list[Emitted]:
    """What is in the outbox as `db` sees it, oldest first. A running relay empties it."""
    with savepoint(db):
        return _from_rows(drivers.execute(db, _OUTBOX, {}))


async def emitted_async(db: object) -> list[Emitted]:
    async with savepoint(db):
        return _from_rows(await drivers.execute_async(db, _OUTBOX, {}))


def savepoint(db: Any) -> Any:
    """A nested transaction, for `with`, or for `async with` if `db` is asynchronous."""
    if any(name.startswith("django.") for name in drivers.class_names(db)):
        from django.db.transaction import atomic

        return atomic(db.alias)
    begin = getattr(db, "begin_nested", None) or getattr(db, "transaction", nullcontext)
    return begin()


def _from_rows(rows: drivers.Rows) -> list[Emitted]:
    decode = msgspec.json.decode
    return [
        Emitted(
            event_id,
            event_type,
            decode(payload),
            target,
            vip,
            at,
            of_the_app(decode(given or "{}")),
            *names,
        )
        for event_id, event_type, payload, target, vip, at, given, *names in rows
    ]
