"""SharedLock deliveries into the events that a handler gets."""

from datetime import UTC, datetime

import msgspec

from fanline import Event
from fanline.errors import IdReused, NotNow, ServerAway
from fanline.event import InvalidData, Malformed
from fanline.handler import Handler
from fanline.postgres.database import Connection
from fanline.store import inbox
from fanline.worker.context import Context
from fanline.worker.delivery import Delivery, Results, ids_by_type

_LONG_AGO = datetime.min.replace(tzinfo=UTC)
_REFERENCED = "SELECT convert_to(fanline.referenced_payload(%s, %s)::text, 'UTF8')"


class Processed:
    """The inbox finds a duplicate anyway, so Redis is asked only when it is likely to know one."""

    def __init__(self, context: Context) -> None:
        self._keys = context.processed
        self._expects_duplicates = True

    async def leave_out(self, batch: list[Delivery], results: Results) -> list[Delivery]:
        if not self._expects_duplicates and not any(delivery.suspect for delivery in batch):
            return batch
        known = {
            event_type: await self._keys.known(event_type, ids)
            for event_type, ids in ids_by_type(batch).items()
        }
        fresh: list[Delivery] = []
        for delivery in batch:
            is_known = delivery.event_id in known[delivery.envelope.event_type]
            (results.duplicate if is_known else fresh).append(delivery)
        return fresh

    def learn_from(self, results: Results) -> None:
        self._expects_duplicates = bool(results.duplicate or results.repeated)


def without_repeats(batch: list[Delivery], results: Results) -> list[Delivery]:
    if len({delivery.event_id for delivery in batch}) == len(batch):
        return batch
    distinct: dict[str, Delivery] = {}
    for delivery in batch:
        if (first := distinct.setdefault(delivery.event_id, delivery)) is delivery:
            continue
        if first.envelope.event_type == delivery.envelope.event_type:
            # A repeat is safe to acknowledge: its first copy is handled, passed on or given back.
            results.repeated.append(delivery)
        else:
            results.fail([delivery], NotNow("An event of another type runs under the same id."))
    return list(distinct.values())


async def with_payloads(
    context: Context, batch: list[Delivery], results: Results
) -> list[Delivery]:
    """Fetches the payloads that travel by reference."""
    whole = []
    for delivery in batch:
        if reference := delivery.envelope.data_ref:
            try:
                async with context.connection() as db:
                    where = [reference.row, delivery.event_id]
                    cursor = await db.execute(_REFERENCED, where, binary=True)
                    (payload,) = await cursor.fetchone() or (None,)
                    await cursor.close()
                if payload is None:
                    raise Malformed("The payload that it refers to is not in the event log.")
            except (ServerAway, Malformed) as error:
                results.fail([delivery], error)
                continue
            delivery.envelope.data = msgspec.Raw(payload)
        whole.append(delivery)
    return whole


def decode(
    context: Context, handler: Handler, batch: list[Delivery], results: Results
) -> dict[Delivery, Event]:
    """New objects on each call, since a handler that failed may have changed the last ones."""
    events = {}
    now, name, since = datetime.now(UTC), context.consumer.name, context.heartbeat.scoped_ids_since
    for delivery in batch:
        envelope = delivery.envelope
        try:
            data = handler.read(envelope.data)
        except InvalidData as invalid:
            results.fail([delivery], invalid)
        else:
            events[delivery] = Event(
                envelope.event_id,
                envelope.event_type,
                envelope.occurred_at or now,
                data,
                delivery.journey.attempt,
                delivery.lane.vip,
                # An event from before the upgrade keeps the follow-up ids that it may have used.
                name if since is None or since <= (envelope.occurred_at or _LONG_AGO) else "",
            )
    return events


async def leave_out_known(
    db: Connection, consumer: str, deliveries: list[Delivery], results: Results
) -> list[Delivery]:
    """Returns those whose id the inbox lacks. The others are duplicates, or reuse an id."""
    known = await inbox.find(db, consumer, [each.event_id for each in deliveries])
    fresh = []
    for delivery in deliveries:
        if delivery.event_id not in known:
            fresh.append(delivery)
        elif (first := known[delivery.event_id]) in (None, delivery.envelope.event_type):
            results.duplicate.append(delivery)
        else:
            why = f"Give it a new id with `fanline dlq edit`: a {first} event has this one."
            results.fail([delivery], IdReused(why))
    return fresh
