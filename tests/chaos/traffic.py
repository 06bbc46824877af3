"""Writes events and posts, and keeps its own record of those that committed."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

import httpx

from fanline import emit_async, emit_many_async
from fanline.errors import ServerAway
from fanline.postgres import database
from fanline.postgres.queries import fetch_value
from tests.chaos.app import BLOB_BYTES

KINDS = {"plain": 9920, "flaky": 15, "patient": 7, "parent": 50, "poison": 7, "large": 1}
AUTHOR, FOLLOWER = 1, 2
_TRANSACTION_EVENTS = 250
_KEYS = 150
_STEP_KINDS = {"plain": 9790, "flaky": 150, "patient": 50, "doomed": 10}
_NEXT_TURN = """
    INSERT INTO turns VALUES (%s, 1) ON CONFLICT (key) DO UPDATE SET n = turns.n + 1 RETURNING n
"""
_BILLED = ("card.charge", "receipt.send", "stock.reserve")


@dataclass
class Record:
    kinds: dict = field(default_factory=dict)
    """Each committed event's kind."""
    shipped: set = field(default_factory=set)
    """Those that the mailer handles too."""
    billed: dict = field(default_factory=lambda: defaultdict(set))
    """Billing's events, by type."""
    posts: set = field(default_factory=set)


class Traffic:
    def __init__(self, stage, random):
        self.record = Record()
        self._pipeline, self._services = stage.pipeline, stage.services
        self._base_url = f"http://127.0.0.1:{stage.http_port}"
        self._random = random
        self._serial = 0

    async def emit(self, events):
        """Returns when that many more events have committed, however many tries it takes."""
        goal = len(self.record.kinds) + events
        while (missing := goal - len(self.record.kinds)) > 0:
            await self._transaction(min(missing, _TRANSACTION_EVENTS))

    async def trickle_until(self, stop):
        """Between the bursts too, so that every lane and retry queue always has traffic."""
        for beat in count():
            if stop.is_set():
                break
            ids = {of_type: [f"{of_type}-{beat}-{n}" for n in range(3)] for of_type in _BILLED}
            kinds = {f"trickle-{beat}-{kind}": kind for kind in ("plain", "flaky")}
            writes = [(of_type, [{}] * 3, {"event_ids": ids[of_type]}) for of_type in _BILLED]
            data = [{"kind": kind} for kind in kinds.values()]
            writes.append(("order.shipped", data, {"event_ids": kinds}))
            if await self._commit(f"trickle-{beat}", writes):
                self.record.kinds |= kinds
                self.record.shipped |= kinds.keys()
                for of_type in _BILLED:
                    self.record.billed[of_type].update(ids[of_type])
            await asyncio.sleep(0.4)

    async def step_until(self, stop):
        """Events with keys. `turns` counts each key's commits, which gives their order."""
        between = asyncio.create_task(self._services.step_until(stop, self._random))
        while not stop.is_set():
            keys = sorted(f"order:{self._random.randrange(_KEYS)}" for _ in range(10))
            with suppress(ServerAway):
                async with database.connection(self._pipeline.settings) as db, db.transaction():
                    for key in keys:
                        await self._step(db, key)
            await asyncio.sleep(0.3)
        await between

    async def _step(self, db, key):
        random, n = self._random, await fetch_value(db, _NEXT_TURN, [key])
        [kind] = random.choices(list(_STEP_KINDS), list(_STEP_KINDS.values()))
        event_type = "step.sent" if random.random() < 0.2 else "step.booked"
        await emit_async(
            db, event_type, {"n": n, "kind": kind}, key=key, vip=random.random() < 0.15
        )

    async def post_until(self, stop):
        """As a client would: the same key again until there is an answer."""
        async with httpx.AsyncClient(base_url=self._base_url, trust_env=False, timeout=3) as http:
            await self._until_answered(http.put, f"/users/{FOLLOWER}/following/{AUTHOR}")
            while not stop.is_set():
                created = await self._until_answered(
                    http.post,
                    "/posts",
                    json={"author_id": AUTHOR, "body": "hello"},
                    headers={"Idempotency-Key": f"post-{len(self.record.posts)}"},
                )
                self.record.posts.add(int(created.json()["id"]))
                await asyncio.sleep(0.3)

    async def _until_answered(self, method, path, **options):
        async with asyncio.timeout(180):
            while True:
                try:
                    response = await method(path, **options)
                except httpx.TransportError:
                    response = None
                if response is not None and response.status_code not in (409, 503):
                    return response.raise_for_status()
                await asyncio.sleep(0.2)

    async def _transaction(self, size):
        random = self._random
        self._serial += 1
        name = f"{self._serial:05}"
        drawn = random.choices(list(KINDS), list(KINDS.values()), k=size)
        kinds = {f"{name}-{n:03}": kind for n, kind in enumerate(drawn)}
        data = [{"kind": kind, "blob": "x" * BLOB_BYTES * (kind == "large")} for kind in drawn]
        event_type = "order.shipped" if random.random() < 0.2 else "order.paid"
        options = {"vip": random.random() < 0.15, "delay": random.choice([0] * 9 + [1])}
        copies, roll_back = random.choice([1] * 9 + [2]), random.random() < 0.05
        writes = [(event_type, data, {"event_ids": kinds, **options})] * copies
        if await self._commit(name, writes, roll_back):
            self.record.kinds |= kinds
            if event_type == "order.shipped":
                self.record.shipped |= kinds.keys()

    async def _commit(self, name, writes, roll_back=False):
        """Returns whether it did."""
        try:
            async with (
                database.connection(self._pipeline.settings) as db,
                db.transaction(force_rollback=roll_back),
            ):
                await db.execute("INSERT INTO commits VALUES (%s)", [name])
                for event_type, data, options in writes:
                    await emit_many_async(db, event_type, data, **options)
        except ServerAway:
            return await self._did_commit(name)
        return not roll_back

    async def _did_commit(self, name):
        """The server died, perhaps during the COMMIT."""
        async with asyncio.timeout(180):
            while True:
                try:
                    return bool(
                        await self._pipeline.rows("SELECT FROM commits WHERE id = %s", [name])
                    )
                except ServerAway:
                    await asyncio.sleep(0.2)
