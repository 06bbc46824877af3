"""Two services with a database each, on the run's servers, which subscribe to each other."""

import asyncio
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from fanline import emit_many_async
from fanline.errors import ServerAway
from fanline.postgres import database
from fanline.postgres.queries import fetch_value
from tests.chaos.neighbour import BLOB_BYTES, OTHER
from tests.support.pipeline import Pipeline
from tests.support.sandbox import with_path

_APP = str(Path(__file__).with_name("neighbour.py"))
_KINDS = {"plain": 9950, "flaky": 45, "large": 5}
_TABLES = """
    CREATE TABLE turns (key text PRIMARY KEY, n integer);
    CREATE TABLE steps (at serial, key text, n integer)
"""
_TAKE_TURNS = """
    INSERT INTO turns VALUES (%(key)s, %(n)s) ON CONFLICT (key) DO UPDATE SET n = turns.n + %(n)s
    RETURNING n
"""


class Services:
    def __init__(self, main):
        """`main` is the pipeline of the run's first installation."""
        self._main, self.pipelines = main, {}

    @property
    def commands(self):
        """The shop has two relays, which overtake each other."""
        commands = {"shop 3": ["relay"]}
        for name in OTHER:
            commands |= {f"{name} 1": ["relay"], f"{name} 2": ["consume", "ledger"]}
        return commands

    def environment(self, name):
        """What a process of that service has in place of the first installation's."""
        proxied = self._main.extra_environment["FANLINE_DATABASE_URL"]
        own = {"DATABASE_URL": with_path(proxied, name), "NAMESPACE": name, "APP": _APP}
        return {f"FANLINE_{setting}": value for setting, value in own.items()}

    async def set_up(self):
        for name in OTHER:
            await self._main.rows(f"CREATE DATABASE {name}")
            own = self.pipelines[name] = Pipeline(self._main.settings, self._main.directory)
            url = with_path(own.settings.database_url, name)
            own.configure(database_url=url, namespace=name, app=(_APP,))
            await own.cli("migrate")
            await own.cli("topology", "declare")
            await own.rows(_TABLES)

    async def step_until(self, stop, random):
        """Both use the same keys. `turns` counts each key's commits, which gives their order."""
        while not stop.is_set():
            settings = self.pipelines[random.choice(["shop", "shop", "depot"])].settings
            with suppress(ServerAway):
                async with database.connection(settings) as db, db.transaction() as transaction:
                    for key in sorted(f"order:{random.randrange(40)}" for _ in range(4)):
                        await _step(db, key, random)
                    transaction.force_rollback = random.random() < 0.05
            await asyncio.sleep(0.3)

    async def faults(self):
        """How many effects were lost, doubled, wrongly dead, uncommitted and out of order."""
        found = Counter()
        for name, own in self.pipelines.items():
            handled = defaultdict(list)
            for key, n in await own.rows("SELECT key, n FROM steps ORDER BY at"):
                handled[key].append(n)
            committed = dict(await self.pipelines[OTHER[name]].rows("TABLE turns"))
            for key in committed.keys() | handled.keys():
                due, first = set(range(1, committed.get(key, 0) + 1)), dict.fromkeys(handled[key])
                found["lost"] += len(due - first.keys())
                found["doubled"] += len(handled[key]) - len(first)
                found["uncommitted"] += len(first.keys() - due)
                found["out_of_order"] += sum(later < before for before, later in pairwise(first))
            found["wrongly_dead"] += await own.value("SELECT count(*) FROM fanline.dead_letters")
        return found


async def _step(db, key, random):
    kinds = random.choices(list(_KINDS), list(_KINDS.values()), k=random.randint(1, 10))
    last = await fetch_value(db, _TAKE_TURNS, {"key": key, "n": len(kinds)})
    data = [
        {"n": n, "kind": kind, "blob": "x" * BLOB_BYTES * (kind == "large")}
        for n, kind in enumerate(kinds, last - len(kinds) + 1)
    ]
    await emit_many_async(db, "step.taken", data, key=key, vip=random.random() < 0.2)
    await emit_many_async(db, "step.private", [{}], key=key)
