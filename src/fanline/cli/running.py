"""Runs a command's coroutine: once, or as a process that lasts until it is told to stop."""

import asyncio
import gc
import signal
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import nullcontext
from typing import Any, TypeVar

import uvloop

from fanline import Consumer
from fanline.app import app_entries, load_consumers
from fanline.errors import UsageError
from fanline.logs import log
from fanline.observability.logs import configure_logs, log_as_a_last_resort
from fanline.postgres.database import Connection
from fanline.processes.environment import load_settings, migrated_database
from fanline.processes.heartbeat import beating
from fanline.settings import Settings
from fanline.store.processes import ROLES

Result = TypeVar("Result")

_FAREWELL_SECONDS = (2, *[0.05] * 10)


def run(work: Coroutine[Any, Any, Result]) -> Result:
    log_as_a_last_resort()
    return uvloop.run(_to_the_end(work))


async def _to_the_end(work: Coroutine[Any, Any, Result]) -> Result:
    """asyncio cancels leftover tasks only once, and aio-pika's may then wait for ever."""
    try:
        return await work
    finally:
        for seconds in _FAREWELL_SECONDS:
            if left := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in left:
                    task.cancel()
                await asyncio.wait(left, timeout=seconds)


def load_app(settings: Settings, *, required: bool = False) -> dict[str, Consumer]:
    """Call it outside the event loop: a user's module may run one of its own as it loads."""
    consumers = load_consumers(run(app_entries(settings)))
    if required and not consumers:
        raise UsageError(
            "FANLINE_APP is not set, and this installation has only consumers of its own. Set it "
            "to the consumers to run: modules, `.py` files or built-in names."
        )
    return consumers


def run_on_database(work: Callable[[Settings, Connection], Awaitable[Result]]) -> Result:
    """Calls `work(settings, db)`, once the schema is known to be current."""

    async def connected(settings: Settings) -> Result:
        async with migrated_database(settings) as db:
            return await work(settings, db)

    return run(connected(load_settings()))


def run_process(name: str, serve: Callable[[Settings, asyncio.Event], Awaitable[None]]) -> None:
    """Calls `serve(settings, stop)`, and sets `stop` on SIGTERM or SIGINT.

    A database that is away at the start is an error, since the likely cause is a wrong setting.
    Later outages are for `serve` to wait out.
    """
    from fanline.observability.process import observed  # Too heavy for the short commands.
    from fanline.topology import identity

    async def main() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with migrated_database(settings) as db:
            await identity.check_unless_away(settings, db)
        async with beating(settings, name) if name in ROLES else nullcontext():
            await serve(settings, stop)
        log.info("Stopped")

    settings = load_settings()
    configure_logs(settings.log_level, name)
    with observed(settings, name):
        # A batch allocates thousands of short-lived objects, none of them in a cycle.
        gc.freeze()
        gc.set_threshold(20_000)
        run(main())
