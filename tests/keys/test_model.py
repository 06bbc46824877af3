"""Random histories of emits, failures and operators' actions, against a model of each key."""

import random
from collections import defaultdict

import pytest

from fanline import cancel_async, emit_async
from tests.support.waiting import eventually

APP = """
    shop = Consumer("shop", ordered=True)
    SEEN = "INSERT INTO seen (key, id) VALUES (%s, %s)"
    pools = []

    @shop.lifespan
    async def keep(pool):
        pools.append(pool)
        yield

    def misbehave(event):
        if event.data == "dies" and not os.path.exists(f"mended {event.event_id}"):
            raise Permanent("no")
        if event.data == "flaky" and event.attempt < 3:
            raise ValueError

    @shop.transactional("booked", batch_size=7)
    async def book(events, db):
        for event in events:
            misbehave(event)
            await db.execute(SEEN, [event.key, event.event_id])

    @shop.external("sent")
    async def send(event):
        misbehave(event)
        async with pools[0].connection() as db:
            await db.execute(SEEN, [event.key, event.event_id])
"""
# An external effect may be repeated, so each counts where it first happened.
SEEN = """
    SELECT key, array_agg(id ORDER BY at)
    FROM (SELECT key, id, min(at) AS at FROM seen GROUP BY key, id) first GROUP BY key
"""
STEPS = {
    "emit": 30, "roll_back": 2, "repeat": 3, "cancel": 2, "replay": 2, "discard": 1, "kill": 1,
    "purge": 1,
}  # fmt: skip


class Model:
    """Each key's events that the consumer is owed, in commit order."""

    def __init__(self):
        self.keys, self.broken = defaultdict(list), set()

    def first_broken(self, key):
        return next((event_id for event_id in self.keys[key] if event_id in self.broken), None)

    def dead(self):
        return sorted(filter(None, map(self.first_broken, self.keys)))

    def seen(self):
        ends = {key: [*ids, None].index(self.first_broken(key)) for key, ids in self.keys.items()}
        return {key: self.keys[key][:end] for key, end in ends.items() if end}


class History:
    def __init__(self, app, db, seed):
        self.app, self.pipeline, self.db = app, app.pipeline, db
        self.random, self.model, self.sent = random.Random(seed), Model(), []
        self.has_purged = False

    async def emit(self, commits=True):
        chance = self.random
        async with self.db.transaction(force_rollback=not commits):
            for _ in range(chance.randint(1, 5)):
                [event_type] = chance.choices(["booked", "sent", "other"], [5, 2, 1])
                [data] = chance.choices(["plain", "flaky", "dies"], [30, 3, 1])
                key, vip = chance.choice("abcde"), chance.random() < 0.2
                event_id = await emit_async(self.db, event_type, data, key=key, vip=vip)
                if commits and event_type != "other":
                    self.model.keys[key].append(event_id)
                    if data == "dies":
                        self.model.broken.add(event_id)
                    else:
                        self.sent.append((event_type, data, key, event_id))

    async def roll_back(self):
        await self.emit(commits=False)

    async def repeat(self):
        for event_type, data, key, event_id in self.random.sample(
            self.sent, min(len(self.sent), 2)
        ):
            await self.pipeline.emit(event_type, data, key=key, event_ids=[event_id])

    async def cancel(self):
        async with self.db.transaction():
            await emit_async(self.db, "booked", "plain", key="a", timer="t")
            assert await cancel_async(self.db, "t")

    async def replay(self):
        for event_id in await self._resolve("replay"):
            self.model.broken.remove(event_id)

    async def discard(self):
        for event_id in await self._resolve("discard"):
            next(ids for ids in self.model.keys.values() if event_id in ids).remove(event_id)

    async def _resolve(self, action):
        if not (dead := self.model.dead()):
            return []
        await self.settle()
        event_id = self.random.choice(dead)
        query = "SELECT id FROM fanline.dead_letters WHERE event_id = %s"
        letter = await eventually(lambda: self.pipeline.value(query, [event_id]))
        if action == "replay":
            (self.pipeline.directory / f"mended {event_id}").touch()
        await self.pipeline.cli(
            "dlq", action, letter, "--yes", *["--no-wait"] * (action == "replay")
        )
        return [event_id]

    async def kill(self):
        self.workers.pop(0).kill()
        self.workers.append(self.app.work())

    async def purge(self):
        for worker in self.workers:
            await worker.terminate()
        await self.emit()
        await self.pipeline.until("SELECT count(*) FROM fanline.outbox", 0)
        async with self.pipeline.channel() as channel:
            await (await channel.get_queue("shop.worker")).purge()
        self.workers, self.has_purged = [self.app.work(), self.app.work()], True

    async def settle(self):
        if self.has_purged:  # The running check would find the loss too, but later.
            await self.pipeline.cli("audit", "--repair", code=None)
            self.has_purged = False

        async def seen():
            return dict(await self.pipeline.rows(SEEN))

        await eventually(seen, self.model.seen(), timeout=120)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
async def test_each_key_is_handled_as_the_model_says(app, pipeline, db, seed):
    await pipeline.rows("CREATE TABLE seen (at serial, key text, id text)")
    await app.declare(APP)
    history = History(app, db, seed)
    history.workers = await pipeline.run("shop", "shop")
    pipeline.start("relay"), pipeline.start("dlq", "archive")
    for step in history.random.choices(list(STEPS), list(STEPS.values()), k=70):
        await getattr(history, step)()
    while history.model.dead():
        await history.replay()
    await history.settle()
    assert sum(map(len, history.model.seen().values())) > 80
    await pipeline.until("SELECT count(*) FROM fanline.held", 0)
