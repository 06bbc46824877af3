"""What a worker keeps in Redis: a shortcut past the inbox, and leases. Never the authority."""

import asyncio
import hashlib
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

from redis import ResponseError

from fanline.errors import NotNow, ServerAway, UsageError, connection_remedy
from fanline.logs import log
from fanline.settings import Settings
from fanline.text import one_line
from fanline.worker import meters
from fanline.worker.redis_link import FAILURES, RedisLink

PROCESSED_SECONDS = 3600
LEASE_MS = 5000
_RENEW_SECONDS = 1
_CALLING = "worker:"
_GATHER_SECONDS = 0.1
_KEYS_AT_ONCE = 3000  # Lua passes at most 8,000 arguments.
# A key takes 150 bytes for an hour. Beyond this rate the inbox, which decides anyway, is cheaper.
_KEYS_PER_SECOND, _KEYS_IN_A_BURST = 500, 5000
_REST_AFTER_FAILURE_SECONDS = 5

# Each script takes a whole batch.
_MATCHING = """
    local found = {}
    for n, key in ipairs(KEYS) do
        if redis.call('GET', key) == ARGV[1] then found[#found + 1] = n end
    end
    return found
"""
# MSETEX takes two thirds of the time, and Redis has it from 8.4.
_SET = f"""
    local words, n = {{}}, #KEYS
    for i, key in ipairs(KEYS) do words[2 * i - 1], words[2 * i] = key, ARGV[1] end
    words[2 * n + 1], words[2 * n + 2] = 'EX', '{PROCESSED_SECONDS}'
    if type(redis.pcall('MSETEX', n, unpack(words))) == 'table' then
        for _, key in ipairs(KEYS) do redis.call('SET', key, ARGV[1], 'EX', {PROCESSED_SECONDS}) end
    end
"""
_ACQUIRE = """
    local won = {}
    for n, key in ipairs(KEYS) do
        if redis.call('SET', key, ARGV[1], 'NX', 'PX', ARGV[2]) then won[#won + 1] = n end
    end
    return won
"""
_RENEW = """
    local gone = {}
    for n, key in ipairs(KEYS) do
        local holder = redis.call('GET', key)
        if not holder then gone[#gone + 1] = n end
        if holder == ARGV[1] then redis.call('SET', key, ARGV[1], 'PX', ARGV[2]) end
    end
    return gone
"""
_HOLDER = "return redis.call('GET', KEYS[1])"
_RELEASE = """
    for _, key in ipairs(KEYS) do
        if redis.call('GET', key) == ARGV[1] then redis.call('DEL', key) end
    end
"""


class ProcessedKeys:
    """`processed:{consumer}:{event_id}`. While Redis is away, the inbox alone decides."""

    def __init__(self, link: RedisLink | None, consumer: str, stamp: Callable[[], str]) -> None:
        self._link = link
        self._consumer = consumer
        self._stamp = stamp
        self._resting_until = 0.0
        self._unwritten: dict[str, list[str]] = {}
        """By their value: the stamp that the inbox had when they were added, and their type."""
        self._wanted = asyncio.Event()
        self._allowed, self._allowed_at = float(_KEYS_IN_A_BURST), time.monotonic()

    async def known(self, event_type: str, ids: Sequence[str]) -> set[str]:
        """Which of the events are known to be done, by a key that names today's inbox."""
        return {ids[n - 1] for n in await self._try(_MATCHING, ids, self._value(event_type)) or ()}

    def remember(self, ids_by_type: Mapping[str, Sequence[str]]) -> None:
        """The keys are only a shortcut: no batch waits for them, and a flood misses most."""
        earned = _KEYS_PER_SECOND * ((now := time.monotonic()) - self._allowed_at)
        self._allowed, self._allowed_at = min(self._allowed + earned, _KEYS_IN_A_BURST), now
        for event_type, ids in ids_by_type.items():
            if some := ids[: int(self._allowed)]:
                self._allowed -= len(some)
                self._unwritten.setdefault(self._value(event_type), []).extend(some)
                self._wanted.set()

    async def keep_written(self) -> None:
        while True:
            await self._wanted.wait()
            await self.write()
            await asyncio.sleep(_GATHER_SECONDS)

    async def write(self) -> None:
        self._wanted.clear()
        unwritten, self._unwritten = self._unwritten, {}
        for value, ids in unwritten.items():
            for start in range(0, len(ids), _KEYS_AT_ONCE):
                await self._try(_SET, ids[start : start + _KEYS_AT_ONCE], value)

    def _value(self, event_type: str) -> str:
        """Empty while the database is away. A digest, since Redis stores a short value for less."""
        stamp = self._stamp()
        return (
            stamp and hashlib.blake2b(f"{stamp}:{event_type}".encode(), digest_size=8).hexdigest()
        )

    async def _try(self, script: str, ids: Sequence[str], value: str) -> Any:
        if not (self._link and ids and value) or time.monotonic() < self._resting_until:
            return None
        try:
            return await self._link.run(script, "processed", self._consumer, ids, value)
        except FAILURES as error:
            self._resting_until = time.monotonic() + _REST_AFTER_FAILURE_SECONDS
            log.warning("Going on without Redis", error=one_line(error))
            return None


class Leases:
    """Keeps two workers from running one event's external call at once, or beyond its limit."""

    def __init__(self, settings: Settings, link: RedisLink, consumer: str) -> None:
        self._settings = settings
        self._link = link
        self._consumer = consumer
        self._token = secrets.token_hex(8)
        self._seconds = meters.LEASE_SECONDS.labels(consumer)
        self._held: dict[str, float] = {}
        """Since when."""
        self._calls = 0
        self._resting_until = 0.0

    @classmethod
    async def connect(cls, settings: Settings, link: RedisLink | None, name: str) -> Self:
        """Proves that it can take a lease."""
        if link is None:
            raise UsageError(
                f"The consumer {name} has an external handler, which needs Redis for its leases. "
                "Set FANLINE_REDIS_URL."
            )
        self, trial = cls(settings, link, name), [f"trial-{secrets.token_hex(8)}", "trial"]
        try:
            for script in (_ACQUIRE, _RENEW, _RELEASE):
                await self._run(link, script, trial)
        except (*FAILURES, ValueError, TypeError) as error:  # The last two: a wrong URL option.
            what = (
                "Redis gives no lease" if isinstance(error, ResponseError) else "Cannot reach Redis"
            )
            raise ServerAway(
                f"{what}: {one_line(error).rstrip('.')}. "
                + connection_remedy(error, "FANLINE_REDIS_URL")
            ) from error
        return self

    async def acquire(self, ids: Sequence[str]) -> set[str]:
        """The events whose lease it got. Raises `NotNow` if Redis is away."""
        try:
            won = await self._run(self._link, _ACQUIRE, ids)
        except FAILURES as error:
            log.warning("No lease can be had without Redis", error=one_line(error))
            await asyncio.sleep(0.5)  # Or the whole backlog would race through the retry queues.
            raise NotNow("Redis is away.") from error
        # After a flush, Redis would grant a lease that this worker still holds.
        leased = {ids[n - 1] for n in won}.difference(self._held)
        self._held.update(dict.fromkeys(leased, time.monotonic()))
        return leased

    async def release(self, ids: Sequence[str]) -> None:
        now = time.monotonic()
        self._seconds.observe(now - min((self._held.pop(each, now) for each in ids), default=now))
        try:
            await self._run(self._link, _RELEASE, ids)
        except FAILURES as error:
            log.warning("Leases are left to expire", error=one_line(error))

    @contextmanager
    def calling(self, worker: str) -> Iterator[None]:
        """Shows that the worker is in a call, also when PostgreSQL hears nothing from it.

        The renewals take this lease and it is left to expire, so a call costs no round trip.
        """
        self._calls += 1
        self._held.setdefault(_CALLING + worker, time.monotonic())
        try:
            yield
        finally:
            self._calls -= 1
            if not self._calls:
                del self._held[_CALLING + worker]

    async def may_be_calling(self, worker: str) -> bool:
        """True while Redis is away: this worker could start no call in the other's place anyway."""
        if time.monotonic() < self._resting_until:
            return True
        try:
            return bool(await self._run(self._link, _HOLDER, [_CALLING + worker]))
        except FAILURES as error:
            self._resting_until = time.monotonic() + _REST_AFTER_FAILURE_SECONDS
            log.warning("A silent worker keeps its places without Redis", error=one_line(error))
            return True

    async def keep_renewed(self) -> None:
        """In a thread, so that a handler that blocks the event loop loses nobody's lease."""
        ended = threading.Event()
        threading.Thread(target=asyncio.run, args=[self._renew_until(ended)], daemon=True).start()
        try:
            await asyncio.Future()
        finally:
            ended.set()

    async def _renew_until(self, ended: threading.Event) -> None:
        async with RedisLink(self._settings) as link:
            while not ended.wait(_RENEW_SECONDS):
                try:
                    await self._renew(link)
                except FAILURES as error:
                    log.warning("Leases could not be renewed", error=one_line(error))

    async def _renew(self, link: RedisLink) -> None:
        ids = list(held := self._held.copy())
        gone = [ids[n - 1] for n in await self._run(link, _RENEW, ids)]
        # What a flush or a failover took is taken again. What was released meanwhile is not.
        await self._run(link, _ACQUIRE, [id_ for id_ in gone if self._held.get(id_) == held[id_]])

    async def _run(self, link: RedisLink, script: str, ids: Sequence[str]) -> Any:
        return ids and await link.run(script, "lease", self._consumer, ids, self._token, LEASE_MS)
