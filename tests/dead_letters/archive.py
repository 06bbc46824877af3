"""Makes dead letters as a worker would send them, and stores them without a broker."""

import json
from datetime import UTC, datetime

from pika.spec import BasicProperties

from fanline.dead_letters import Selection, archiver, details, page
from fanline.dead_letters.arrivals import arrival_of
from fanline.retry_state import DEATH_HEADER, RETRY_STATE_HEADER, Death, RetryState, as_header
from fanline.topology.layout import Layout

ANY = Selection(state="any")


def envelope(event_id, data=None, event_type="order.paid"):
    return json.dumps({"event_id": event_id, "event_type": event_type, "data": data}).encode()


def death(
    consumer="shop",
    error_type="KeyError",
    error="price",
    place="app.py:7 in pay",
    at=None,
    reason="exhausted",
):
    at = at or datetime.now(UTC)
    died = Death(consumer, reason, error_type, error, place, "the frames", at)
    return {DEATH_HEADER: as_header(died), RETRY_STATE_HEADER: as_header(RetryState(attempt=7))}


class Archive:
    def __init__(self, db):
        self.db = db

    async def rows(self, query, *parameters):
        cursor = await self.db.execute(query, parameters or None)
        return await cursor.fetchall() if cursor.description is not None else []

    async def subscribe(self, name="shop", *, working=False):
        await self.rows("INSERT INTO fanline.consumers VALUES (%s, '{}')", name)
        await self.rows("INSERT INTO fanline.subscriptions VALUES (%s, 'order.paid')", name)
        if working:
            beat = "INSERT INTO fanline.workers VALUES (%s, %s, '', 1, now(), 'infinity', 0)"
            await self.rows(beat, name, name)

    async def arrive(self, *bodies, headers=None, key="shop.worker"):
        """A text stands for an event with that id."""
        properties = BasicProperties(headers=death() if headers is None else headers)
        encoded = [envelope(body) if isinstance(body, str) else body for body in bodies]
        arrivals = [(arrival_of(Layout(), key, properties, body), body) for body in encoded]
        await archiver.archive(self.db, arrivals)

    async def complete(self, *event_ids, consumer="shop"):
        query = "INSERT INTO fanline.inbox (consumer, event_id) SELECT %s, unnest(%s::text[])"
        await self.rows(query, consumer, list(event_ids))

    async def take_outbox(self):
        """Each row's event id and headers."""
        return dict(await self.rows("DELETE FROM fanline.outbox RETURNING event_id, headers"))

    async def states(self):
        return {letter.event_id: letter.state for letter in await page(self.db, ANY, limit=5000)}

    async def all(self):
        return [letter async for letter in details(self.db, ANY)]
