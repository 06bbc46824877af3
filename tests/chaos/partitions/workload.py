"""The services' own tables, and what their writers put into one transaction."""

import time

from fanline import cancel_async, emit_async, emit_many_async

OTHER = {"shop": "depot", "depot": "shop"}
BLOB_BYTES = 1_500_000
RATE, MAX_RUNNING = 20, 2
"""The mailer's limits, for each tenant."""
TICK_SECONDS = 5
RIGHTLY_DEAD, UNTIL_REPLAYED = "It is rightly dead.", "It fails until it is replayed."
PEOPLE = [f"person-{n}" for n in range(10)]
TABLES = """
    CREATE TABLE commits (id text);
    CREATE TABLE written (id text, type text, kind text, person text, at float8);
    CREATE TABLE turns (key text PRIMARY KEY, n integer);
    CREATE TABLE cancelled (id text);
    CREATE TABLE effects (at bigserial, path text, id text, key text, n integer);
    CREATE INDEX ON effects (id);
    CREATE TABLE deaths (id text, error text);
    CREATE TABLE ticks (tick float8)
"""
_ENTRY_KINDS = {"plain": 9700, "parent": 200, "flaky": 60, "poison": 20, "doomed": 15, "large": 5}
_STEP_KINDS = {"plain": 9880, "flaky": 100, "doomed": 10, "large": 10}
_CALL_KINDS = {"plain": 99, "flaky": 1}
_KEYS = 30
_TAKE_TURN = """
    INSERT INTO turns VALUES (%(key)s, %(n)s) ON CONFLICT (key) DO UPDATE SET n = turns.n + %(n)s
    RETURNING n
"""
_NOTE_WRITTEN = """
    INSERT INTO written
    SELECT *, %s FROM unnest(%s::text[], %s::text[], %s::text[], %s::text[])
"""
_NOTE_EFFECTS = """
    INSERT INTO effects (path, id, key, n)
    SELECT %s, * FROM unnest(%s::text[], %s::text[], %s::integer[])
"""


async def note_effects(db, path, events):
    columns = zip(*((each.event_id, each.key, each.data.get("n")) for each in events), strict=True)
    await db.execute(_NOTE_EFFECTS, [path, *map(list, columns)])


class Transaction:
    """Each event's id begins with the transaction's. `written` commits together with the events."""

    def __init__(self, db, name):
        self._db, self.name, self._written = db, name, []

    async def at_random(self, random, timers):
        """`timers` has the writer's latest ones, which it may cancel."""

        def some(kinds, count):
            data = [{"kind": kind} for kind in random.choices([*kinds], [*kinds.values()], k=count)]
            for each in data:
                if each["kind"] in ("plain", "flaky") and random.random() < 0.1:
                    each["person"] = random.choice(PEOPLE)
            return data

        is_burst, vip = random.random() < 0.03, random.random() < 0.1
        for key in sorted({f"order:{random.randrange(_KEYS)}" for _ in range(2)}):
            if random.random() < 0.25:
                await self._steps("step.sent", key, some(_CALL_KINDS, 1), vip=vip)
            else:
                await self._steps(
                    "step.booked", key, some(_STEP_KINDS, random.randint(1, 4)), vip=vip
                )
        await self._emit("entry.booked", some(_ENTRY_KINDS, 600 if is_burst else 3), vip=vip)
        if is_burst or random.random() < 0.3:
            tenant = {"tenant": random.choice(["quick", "slow"])}
            await self._emit(
                "mail.wanted", some(_CALL_KINDS, 60 if is_burst else 1), headers=tenant
            )
        if random.random() < 0.3:
            timers.append(await self._timer(random.uniform(0.2, 3)))
        elif (
            timers and random.random() < 0.3 and await cancel_async(self._db, timer := timers.pop())
        ):
            await self._db.execute("INSERT INTO cancelled VALUES (%s)", [timer])
        await self._finish()

    async def as_probe(self):
        """One good event on each path. No dead one can hold its key."""
        await self._steps("step.booked", self.name, [{"kind": "plain"}])
        await self._steps("step.sent", self.name, [{"kind": "plain"}])
        await self._emit("entry.booked", [{"kind": "plain"}])
        await self._emit("mail.wanted", [{"kind": "plain"}], headers={"tenant": "slow"})
        await self._timer(0.1)
        await self._finish()

    async def _steps(self, event_type, key, data, **options):
        """The key's row stays locked until the commit, so `n` counts in the order of commits."""
        cursor = await self._db.execute(_TAKE_TURN, {"key": key, "n": len(data)})
        (last,) = await cursor.fetchone()
        numbered = [each | {"n": n} for n, each in enumerate(data, last - len(data) + 1)]
        await self._emit(event_type, numbered, key=key, **options)

    async def _emit(self, event_type, data, **options):
        ids = [self._note(event_type, each) for each in data]
        data = [d | {"blob": "x" * BLOB_BYTES} if d["kind"] == "large" else d for d in data]
        await emit_many_async(self._db, event_type, data, event_ids=ids, **options)

    async def _timer(self, delay):
        name = self._note("timer.fired", data := {"kind": "plain"})
        await emit_async(self._db, "timer.fired", data, event_id=name, timer=name, delay=delay)
        return name

    def _note(self, event_type, data):
        event_id = f"{self.name}.{len(self._written)}"
        self._written.append((event_id, event_type, data["kind"], data.get("person")))
        return event_id

    async def _finish(self):
        columns = map(list, zip(*self._written, strict=True))
        await self._db.execute(_NOTE_WRITTEN, [time.monotonic(), *columns])
        await self._db.execute("INSERT INTO commits VALUES (%s)", [self.name])
