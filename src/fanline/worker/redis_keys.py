"""What a worker keeps in Redis: a shortcut past the inbox, and leases. Never the authority."""

import asyncio
import hashlib
import secrets
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, Self

import redis
import redis.asyncio
import structlog

from fanline.errors import NotNow, ServerAway, UsageError, connection_remedy
from fanline.settings import Settings
from fanline.text import one_line
from fanline.worker import meters

log = structlog.get_logger()

PROCESSED_SECONDS = 3600
LEASE_MS = 5000
_RENEW_SECONDS = 1
_GATHER_SECONDS = 0.1
_KEYS_AT_ONCE = 3000  # Lua passes at most 8,000 arguments.
_MOST_UNWRITTEN = 100_000
_REST_AFTER_FAILURE_SECONDS = 5
_CLIENT_OPTIONS: dict[str, Any] = {"socket_timeout": 2, "socket_connect_timeout": 2}

# Each script takes a whole batch. The keys come joined by NUL, which no event id holds: a thousand
# arguments would cost the client more than all the rest of the work.
_EACH_KEY = (
    "local n = 0 for id in string.gmatch(ARGV[2], '%Z+') do local key = ARGV[1] .. id n = n + 1"
)
_MATCHING = f"""
    local found = {{}}
    {_EACH_KEY} if redis.call('GET', key) == ARGV[3] then found[#found + 1] = n end end
    return found
"""
# MSETEX takes two thirds of the time, and Redis has it from 8.4.
_SET = f"""
    local words = {{}}
    {_EACH_KEY} words[2 * n - 1], words[2 * n] = key, ARGV[3] end
    words[2 * n + 1], words[2 * n + 2] = 'EX', '{PROCESSED_SECONDS}'
    if type(redis.pcall('MSETEX', n, unpack(words))) == 'table' then
        for i = 1, n do redis.call('SET', words[2 * i - 1], ARGV[3], 'EX', {PROCESSED_SECONDS}) end
    end
"""
_ACQUIRE = f"""
    local won = {{}}
    {_EACH_KEY}
        if redis.call('SET', key, ARGV[3], 'NX', 'PX', ARGV[4]) then won[#won + 1] = n end
    end
    return won
"""
# A lease that a flush or a restart took away is taken again, unless somebody else has it by now.
_RENEW = f"""{_EACH_KEY}
    local holder = redis.call('GET', key)
    if not holder or holder == ARGV[3] then redis.call('SET', key, ARGV[3], 'PX', ARGV[4]) end
end"""
_RELEASE = f"{_EACH_KEY} if redis.call('GET', key) == ARGV[3] then redis.call('DEL', key) end end"


@asynccontextmanager
async def redis_client(settings: Settings) -> AsyncIterator[redis.asyncio.Redis | None]:
    if not settings.has_redis:
        yield None
        return
    async with redis.asyncio.Redis.from_url(settings.redis_client_url, **_CLIENT_OPTIONS) as client:
        yield client


def _run(client: Any, script: str, prefix: str, ids: Iterable[str], value: str) -> Any:
    """With a plain client or an async one."""
    return client.eval(script, 0, prefix, "\0".join(ids), value, LEASE_MS)


class ProcessedKeys:
    """`processed:{consumer}:{event_id}`. While Redis is away, the inbox alone decides."""

    def __init__(
        self, client: redis.asyncio.Redis | None, prefix: str, stamp: Callable[[], str]
    ) -> None:
        self._client = client
        self._prefix = prefix
        self._stamp = stamp
        self._resting_until = 0.0
        self._unwritten: dict[str, list[str]] = {}
        """By their value: the stamp that the inbox had when they were added, and their type."""
        self._wanted = asyncio.Event()

    async def known(self, event_type: str, ids: Sequence[str]) -> set[str]:
        """Which of the events are known to be done, by a key that names today's inbox."""
        return {ids[n - 1] for n in await self._try(_MATCHING, ids, self._value(event_type)) or ()}

    def remember(self, ids_by_type: Mapping[str, Sequence[str]]) -> None:
        """The keys are only a shortcut: no batch waits for them, and a slow Redis misses some."""
        if sum(map(len, self._unwritten.values())) < _MOST_UNWRITTEN:
            for event_type, ids in ids_by_type.items():
                self._unwritten.setdefault(self._value(event_type), []).extend(ids)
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
        if not (self._client and ids and value) or time.monotonic() < self._resting_until:
            return None
        try:
            return await _run(self._client, script, self._prefix, ids, value)
        except redis.RedisError as error:
            self._resting_until = time.monotonic() + _REST_AFTER_FAILURE_SECONDS
            log.warning("Going on without Redis", error=one_line(error))
            return None


class Leases:
    """Keeps two workers from running an external handler on one event at the same time."""

    def __init__(self, settings: Settings, client: redis.asyncio.Redis, consumer: str) -> None:
        self._url = settings.redis_client_url
        self._client = client
        self._prefix = f"{settings.prefix}lease:{consumer}:"
        self._token = secrets.token_hex(8)
        self._seconds = meters.LEASE_SECONDS.labels(consumer)
        self._held: dict[str, float] = {}
        """Since when."""

    @classmethod
    async def connect(
        cls, settings: Settings, client: redis.asyncio.Redis | None, name: str
    ) -> Self:
        if client is None:
            raise UsageError(
                f"The consumer {name} has an external handler, which needs Redis for its leases. "
                "Set FANLINE_REDIS_URL."
            )
        try:
            await client.ping()
        except redis.RedisError as error:
            raise ServerAway(
                f"Cannot reach Redis: {one_line(error).rstrip('.')}. "
                + connection_remedy(error, "FANLINE_REDIS_URL")
            ) from error
        return cls(settings, client, name)

    async def acquire(self, ids: Sequence[str]) -> set[str]:
        """The events whose lease it got. Raises `NotNow` if Redis is away."""
        try:
            won = await _run(self._client, _ACQUIRE, self._prefix, ids, self._token)
        except redis.RedisError as error:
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
            await _run(self._client, _RELEASE, self._prefix, ids, self._token)
        except redis.RedisError as error:
            log.warning("Leases are left to expire", error=one_line(error))

    async def keep_renewed(self) -> None:
        """In a thread, so that a handler that blocks the event loop loses nobody's lease."""
        ended = threading.Event()
        threading.Thread(target=self._renew_until, args=[ended], daemon=True).start()
        try:
            await asyncio.Future()
        finally:
            ended.set()

    def _renew_until(self, ended: threading.Event) -> None:
        with redis.Redis.from_url(self._url, **_CLIENT_OPTIONS) as client:
            while not ended.wait(_RENEW_SECONDS):
                if held := self._held.copy():
                    try:
                        _run(client, _RENEW, self._prefix, held, self._token)
                    except redis.RedisError as error:
                        log.warning("Leases could not be renewed", error=one_line(error))
