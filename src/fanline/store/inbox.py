"""The inbox: one row for each event that a consumer is done with.

Ids travel as a JSON array, which costs a fraction of any driver's adaptation of a list.
"""

from collections.abc import Sequence
from itertools import chain

import msgspec

from fanline.errors import IdReused
from fanline.postgres.database import Connection
from fanline.worker.delivery import Delivery, Results, ids_by_type
from fanline.worker.transactions.base import Transaction

_ADD = "SELECT fanline.add_to_inbox(%(consumer)s, %(ids)s, %(type)s, %(other_types)s)"
_OPEN_BATCH = """
    SELECT fanline.open_batch(%(consumer)s, %(ids)s, %(idle_limit)s, %(type)s, %(other_types)s)
"""
# Lateral, so that a plan made for an empty inbox still uses the key when it has millions of rows.
# For a row without a type, the log tells which one came first.
_FIND = """
    SELECT id, coalesce(found.event_type, (
        SELECT event_type FROM fanline.event_log log JOIN fanline.subscriptions USING (event_type)
        WHERE event_id = given.id AND consumer = %(consumer)s
          AND coalesce(target, consumer) = consumer
        ORDER BY (published_at, log.id) LIMIT 1))
    FROM json_array_elements_text(%(ids)s::json) AS given (id), LATERAL (
        SELECT event_type FROM fanline.inbox
        WHERE consumer = %(consumer)s AND event_id = given.id LIMIT 1
    ) found
"""


async def add(db: Connection, consumer: str, deliveries: Sequence[Delivery]) -> None:
    """Their ids must be distinct."""
    await db.execute(_ADD, _rows(consumer, deliveries))


async def begin_with(
    transaction: Transaction, consumer: str, deliveries: Sequence[Delivery], idle_seconds: float
) -> set[str]:
    """Begins a handler's transaction with `add`, and returns the ids that were there already."""
    given = _rows(consumer, deliveries) | {"idle_limit": f"{idle_seconds:.3f}s"}
    return set(await transaction.begin(_OPEN_BATCH, given))


async def leave_out_known(
    db: Connection, consumer: str, deliveries: Sequence[Delivery], results: Results
) -> list[Delivery]:
    """Returns those whose id the inbox lacks. The others are duplicates, or reuse an id."""
    where = {"consumer": consumer, "ids": _as_json([each.event_id for each in deliveries])}
    known = dict(await (await db.execute(_FIND, where, prepare=False)).fetchall())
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


def _rows(consumer: str, deliveries: Sequence[Delivery]) -> dict[str, str]:
    grouped = ids_by_type(deliveries)
    usual, *others = sorted(grouped, key=lambda event_type: -len(grouped[event_type]))
    return {
        "consumer": consumer,
        "ids": _as_json(list(chain(*grouped.values()))),
        "type": usual,
        "other_types": _as_json({id_: other for other in others for id_ in grouped[other]}),
    }


def _as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()
