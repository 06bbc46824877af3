"""A pipeline with one small consumer, and direct access to its broker."""

from fanline.amqp.connection import connected
from fanline.amqp.management import Management
from fanline.app import load_consumers
from fanline.outbox_relay.repair import run_requested_repairs
from fanline.postgres import database
from fanline.topology.declare import declare
from fanline.topology.layout import Layout
from fanline.topology.plan import plan

APP = """
    from fanline import Consumer

    timeline = Consumer("timeline")

    @timeline.transactional("post.created")
    async def record(events, db):
        ids = [event.event_id for event in events]
        await db.execute("INSERT INTO effects SELECT unnest(%s::text[])", [ids])
"""


class Installation:
    def __init__(self, pipeline, api):
        self.pipeline, self._api = pipeline, api
        pipeline.write_app(APP)
        pipeline.configure(retry_delays=("1s",))

    @property
    def app(self):
        return load_consumers(self.pipeline.settings.app).values()

    async def http(self, method, collection, *path, **body):
        url = "/".join(["/api", collection, self.pipeline.vhost, *path])
        response = await self._api.request(method, url, json=body if method != "GET" else None)
        response.raise_for_status()
        return response.json() if response.content else None

    async def amqp(self, method, *arguments, **options):
        async with connected(self.pipeline.settings) as broker:
            return await broker.call(method, *arguments, **options)

    async def old_queue(self, name, **arguments):
        """`message_ttl=5` stands for x-message-ttl."""
        named = {"x-" + key.replace("_", "-"): value for key, value in arguments.items()}
        await self.amqp("queue_declare", name, durable=True, arguments=named)

    async def plan(self):
        settings = self.pipeline.settings
        async with database.connection(settings) as db, connected(settings) as broker:
            return await plan(settings, db, broker, self.app)

    async def watch_once(self):
        """What the relay does every few seconds."""
        settings = self.pipeline.settings
        async with database.connection(settings) as db, connected(settings) as broker:
            await declare(db, broker, Layout(settings.prefix), api=Management(settings))
            await run_requested_repairs(db)

    async def with_effects(self):
        await self.pipeline.rows("CREATE TABLE effects (event_id text)")

    async def applied_once(self, ids):
        await self.pipeline.until("SELECT count(DISTINCT event_id) FROM effects", len(ids))
        rows = await self.pipeline.rows("SELECT event_id FROM effects")
        assert sorted(event_id for (event_id,) in rows) == sorted(ids)
