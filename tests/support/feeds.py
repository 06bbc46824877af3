"""Drives posts, timelines and analytics without a broker: a test decides what is handled when."""

from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime

import httpx
import msgspec
from psycopg import sql

from fanline import Event
from fanline.consumers.analytics import analytics
from fanline.consumers.timeline import timeline
from tests.support.waiting import eventually


@dataclass(frozen=True)
class Sent:
    event_id: str
    event_type: str
    occurred_at: datetime
    payload: str
    vip: bool = False
    target: str | None = None

    @classmethod
    def of(cls, event_type, at=None, **data):
        return cls("made-up", event_type, at or datetime.now(UTC), msgspec.json.encode(data))


class Feeds:
    def __init__(self, db):
        self.db = db

    async def rows(self, query, *parameters):
        cursor = await self.db.execute(query, parameters or None)
        return await cursor.fetchall() if cursor.description is not None else []

    async def column(self, query, *parameters):
        return [row[0] for row in await self.rows(query, *parameters)]

    async def call(self, function, *arguments, **named):
        """The rows of `fanline.<function>`."""
        places = ["%s"] * len(arguments) + [f"{name} => %s" for name in named]
        query = f"SELECT * FROM fanline.{function}({', '.join(places)})"
        return await self.rows(query, *arguments, *named.values())

    async def post(self, author, body="hello", **options):
        return (await self.call("create_post", author, body, **options))[0][0]

    async def audience(self, author, followers):
        followers = list(followers)
        assert await self.call("import_follows", followers, [author] * len(followers), None) == []

    async def configure(self, **settings):
        for name, value in settings.items():
            update = sql.SQL("UPDATE fanline.feed_settings SET {} = %s")
            await self.db.execute(update.format(sql.Identifier(name)), [value])

    async def take(self):
        """Empties the outbox, as the relay would."""
        rows = await self.rows(
            """WITH sent AS (DELETE FROM fanline.outbox RETURNING *)
               SELECT event_id, event_type, occurred_at, payload::text, vip, target
               FROM sent ORDER BY id"""
        )
        return [Sent(*row) for row in rows]

    async def handle(self, sent, consumers=(timeline, analytics)):
        """One transaction for each handler that wants some of the events. There is no inbox."""
        for consumer in consumers:
            batches = {}
            for one in sent:
                handler = consumer.handlers.get(one.event_type)
                if handler and one.target in (None, consumer.name):
                    data = handler.decode(msgspec.Raw(one.payload))
                    event = Event(one.event_id, one.event_type, one.occurred_at, data, vip=one.vip)
                    batches.setdefault(handler, []).append(event)
            for handler, events in batches.items():
                async with self.db.transaction():
                    await handler.function(events, self.db)

    async def drain(self):
        while sent := await self.take():
            await self.handle(sent)

    async def timeline(self, reader, page_size=50):
        """Every page of it, as post ids."""
        ids = []
        while True:
            page = await self.call("timeline_page", reader, page_size, ids[-1] if ids else None)
            ids += [row[0] for row in page]
            if len(page) < page_size:
                return ids

    async def stored(self):
        return set(await self.rows("SELECT user_id, post_id FROM fanline.timeline_entries"))

    async def counts(self, author):
        """Posts, deletes, follows gained, follows lost and pushes; None without a row."""
        rows = await self.rows("SELECT * FROM fanline.author_totals WHERE author_id = %s", author)
        return rows[0][1:] if rows else None

    async def until_another_waits(self):
        """Returns when some connection is waiting for a lock of this one."""
        query = """SELECT pid FROM pg_locks
                   WHERE NOT granted AND pg_backend_pid() = ANY (pg_blocking_pids(pid))"""
        await eventually(lambda: self.column(query))


@asynccontextmanager
async def api_client(settings):
    """A client of the app, in this process."""
    from fanline.web.app import create_app

    app = create_app(settings)
    transport = httpx.ASGITransport(app)
    async with (
        app.router.lifespan_context(app),
        httpx.AsyncClient(transport=transport, base_url="http://localhost:8000") as client,
    ):
        yield client
