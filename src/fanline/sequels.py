"""What follows a handler, in a transaction: `then=` after its success, `on_dead` after a death."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING, Any

import msgspec

from fanline.errors import UsageError
from fanline.event import MAX_TYPE_BYTES, Event, InvalidData, is_name
from fanline.handler import Handler, name_of, runner
from fanline.headers import of_the_app
from fanline.payload import payload_decoder

if TYPE_CHECKING:
    from fanline.worker.transactions.base import Transaction

NOTICE_PREFIX = "fanline.dead."
_decode_plainly = payload_decoder(Any)


class Notice(msgspec.Struct):
    """The data of the event that `fanline.announce_death` emits."""

    event_id: str
    event_type: str
    key: str | None
    vip: bool
    occurred_at: datetime
    attempts: int
    error: str
    headers: dict[str, Any]
    data: msgspec.Raw


def notice_type(event_type: str) -> str:
    if not is_name(name := NOTICE_PREFIX + event_type, MAX_TYPE_BYTES):
        most = MAX_TYPE_BYTES - len(NOTICE_PREFIX)
        raise UsageError(f"on_dead takes event types of up to {most} bytes. Use a shorter one.")
    return name


def given(handler: Handler, second: object) -> Handler:
    """The transactional handler that calls `function(event, second, db)`."""
    function: Callable[..., Any] = handler.function

    def call(events: list[Event], db: Any) -> object:
        return function(events[0], second, db)

    call.__qualname__ = name_of(function)
    return replace(handler, function=call, run=runner(call, True, handler.threads, handler.around))


def results_by_id(event_ids: list[str], returned: object) -> dict[str, object]:
    """A handler of batches returns its results by event id, or one for all."""
    if isinstance(returned, Mapping):
        by_id = {str(name): result for name, result in returned.items()}
        if not by_id or not by_id.keys().isdisjoint(event_ids):
            return by_id
    return dict.fromkeys(event_ids, returned)


def on_notices(handler: Handler) -> Handler:
    """Has a handler of `(event, error, db)` take notices, and get the events that they tell of."""

    async def run(notices: list[Event[Notice]], transaction: "Transaction") -> None:
        event = dead_event(handler, notices[0])
        await given(handler, notices[0].data.error).run([event], transaction)

    decode = msgspec.json.Decoder(Notice).decode
    return replace(handler, run=run, decode=decode, broadcast=False, source=None)


def dead_event(handler: Handler, notice: Event[Notice]) -> Event:
    """Data that does not fit may be why it died, so that comes as plain JSON, or else as None."""
    told, data = notice.data, None
    try:
        data = handler.read(told.data)
    except InvalidData:
        with suppress(ValueError, RecursionError):
            data = _decode_plainly(told.data)
    names, attempt = (told.event_id, told.event_type, told.occurred_at), max(told.attempts, 1)
    headers = of_the_app(told.headers)
    event = Event(*names, data, attempt, told.vip, notice.id_scope, headers, told.key)
    return handler.as_sent(event)
