"""Tells a server that is silent from work that is slow, and says so in plain words."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar

from fanline.amqp.connection import Broker
from fanline.amqp.transport import away, parameters_for
from fanline.errors import FanlineError, ServerAway, connection_remedy
from fanline.postgres import database
from fanline.settings import Settings
from fanline.text import one_line

Result = TypeVar("Result")
Work = Coroutine[Any, Any, Result]

SILENT_SECONDS = 2.5
SLOW_SECONDS = 0.5
"""Work that takes longer is a reason to ask whether its server is there."""
_SILENCE = f"no answer in {SILENT_SECONDS:g} s"
_TICK_SECONDS = 0.25

_UNREACHED = re.compile(r"(Cannot reach (?:RabbitMQ at \S+|Redis): )(.*)(\. Check FANLINE_.*)")
# The clients' own words for a cause, and ours.
_CAUSES = {
    r"^(no answer in|the virtual host)|certificate": None,
    r"ACCESS_REFUSED|authentication|password": "it refuses the user or the password",
    r"refused|Connect call failed|Error 111": "it refuses connections",
    r"not known|name resolution|No address": "its name is not found",
    r"no route|unreachable": "there is no route to it",
    r"timeout|timed out|heartbeat|no activity": "it does not answer",
    r"loading": "it is still starting",
    r"SSL|TLS": "the TLS handshake failed",
    r"": "the connection was closed",
}


def plainly(error: object) -> str:
    """An error's text, without the internals of the client of RabbitMQ or Redis."""
    if not (parts := _UNREACHED.fullmatch(str(error))):
        return str(error)
    cause = next(ours for theirs, ours in _CAUSES.items() if re.search(theirs, parts[2], re.I))
    return f"{parts[1]}{cause or parts[2]}{parts[3]}"


@asynccontextmanager
async def started(work: Work[Result]) -> AsyncIterator[asyncio.Task[Result]]:
    """Drops the work when the block ends, and gives it no time for farewells to a silent server."""
    task = asyncio.create_task(work)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    try:
        yield task
    finally:
        while task.cancel():
            await asyncio.wait([task], timeout=0.02)


async def ends_within(seconds: float, *tasks: asyncio.Task[Any]) -> bool:
    """Whether one does. It counts ticks, so a stall of this process does not use up the time."""
    for _ in range(round(seconds / _TICK_SECONDS)):
        done, _ = await asyncio.wait(tasks, timeout=_TICK_SECONDS, return_when="FIRST_COMPLETED")
        if done:
            return True
    return False


async def while_answering(work: Work[Result], ping: Callable[[], Work[None]]) -> Result:
    """Waits for the work until a ping fails, and then raises that one's error."""
    async with started(work) as task:
        while not await ends_within(SLOW_SECONDS, task):
            async with started(ping()) as pinging:
                await asyncio.wait([task, pinging], return_when="FIRST_COMPLETED")
                if not task.done():
                    pinging.result()
        return task.result()


async def error_of(
    ping: Callable[[Settings], Work[None]], settings: Settings, after: float = 0
) -> str | None:
    await asyncio.sleep(after)
    try:
        await ping(settings)
    except FanlineError as error:
        return plainly(error)
    return None


class Lookout:
    """Asks a server again and again, so that slow work does not hide its outage."""

    def __init__(self, ping: Callable[[Settings], Work[None]]) -> None:
        self._ping, self._has_asked = ping, asyncio.Event()
        self.error: str | None = None
        """The latest answer's."""

    async def watch(self, settings: Settings, after: float = 0) -> None:
        try:
            while True:
                self.error, after = await error_of(self._ping, settings, after), SLOW_SECONDS
                self._has_asked.set()
        finally:
            self._has_asked.set()

    async def answer(self, watching: asyncio.Task[None]) -> str | None:
        """Waits for the first one."""
        await self._has_asked.wait()
        if watching.done():
            watching.result()
        return self.error


async def ping_database(settings: Settings) -> None:
    async def ask() -> None:
        async with database.connection(settings):
            pass

    await _answered(ask(), database.away(settings, _SILENCE))


async def ping_broker(settings: Settings) -> None:
    """Of a cluster, any node will do."""
    if len(errors := await _errors_of_nodes(settings)) == len(settings.amqp_urls):
        raise ServerAway(errors[-1])


async def ping_cluster(settings: Settings) -> None:
    """Raises if some nodes fail, but not all."""
    nodes = len(settings.amqp_urls)
    if nodes > 1 and 0 < len(errors := await _errors_of_nodes(settings)) < nodes:
        raise ServerAway(errors[0])


async def _errors_of_nodes(settings: Settings) -> list[str]:
    pings = [error_of(partial(_ping_node, url), settings) for url in settings.amqp_urls]
    return [error for error in await asyncio.gather(*pings) if error]


async def _ping_node(url: str, settings: Settings) -> None:
    node = parameters_for(settings, url)

    async def ask() -> None:
        await (await Broker.open(node)).close()

    await _answered(ask(), away(node, _SILENCE))


async def ping_redis(settings: Settings) -> None:
    if not settings.has_redis:
        return
    from fanline.worker.redis_link import FAILURES, RedisLink  # Most commands never need it.

    def unreached(cause: object) -> ServerAway:
        remedy = connection_remedy(cause, "FANLINE_REDIS_URL")
        return ServerAway(f"Cannot reach Redis: {one_line(cause).rstrip('.')}. {remedy}")

    async def ask() -> None:
        try:
            async with RedisLink(settings) as link:
                await (await link.client()).ping()
        except (*FAILURES, ValueError, TypeError) as error:  # The last two: a wrong URL option.
            raise unreached(error) from error

    await _answered(ask(), unreached(_SILENCE))


async def _answered(work: Work[None], silence: ServerAway) -> None:
    async with started(work) as task:
        if not await ends_within(SILENT_SECONDS, task):
            raise silence
        task.result()
