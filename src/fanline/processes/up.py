"""`fanline up` and `fanline autoscale`: one process that runs the others."""

import asyncio
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime

from fanline.apps import Consumers
from fanline.lifecycle import in_background, repeat, wait_any
from fanline.logs import log
from fanline.maintenance.alerts.webhook import AlertSettings, run_alerts
from fanline.maintenance.monitoring import run_monitor
from fanline.maintenance.monitoring.depths import both_servers
from fanline.maintenance.monitoring.shedding import SheddingSettings
from fanline.postgres.database import Connection
from fanline.postgres.queries import clock
from fanline.processes.autoscaler import Autoscaler
from fanline.processes.rule import AutoscaleSettings
from fanline.processes.supervisor import FIRST_PAUSE, Supervisor
from fanline.settings import Settings

_START_SECONDS = 60
_WITH_HEARTBEAT = ("consume", "scheduler", "relay", "dlq")
_BEATING = """
    SELECT pid FROM fanline.workers WHERE host = %(host)s AND started_at >= %(began)s
    UNION SELECT pid FROM fanline.processes
    WHERE host = %(host)s AND seen_at >= %(began)s AND role IN ('relay', 'archiver')
"""


def check_settings() -> None:
    """Raises for a wrong one now, before anything is started."""
    for group in (SheddingSettings, AlertSettings, AutoscaleSettings):
        group.load()


async def supervise(
    consumers: Consumers,
    settings: Settings,
    stop: asyncio.Event,
    *,
    address: tuple[str, int] | None = None,
    reloading: tuple[str, ...] = (),
    on_ready: Callable[[list[str]], None] = lambda _: None,
    on_stop: Callable[[], None] = lambda: None,
) -> None:
    """Runs autoscaled workers until `stop` is set. With an `address` to serve, it runs all else.

    reloading: the entries of FANLINE_APP, if a change of their code is to restart them.
    """
    supervisor = Supervisor(settings)
    autoscaler = Autoscaler(settings, consumers, supervisor)
    try:
        async with both_servers(settings) as (db, broker):
            began = await clock(db)
            await autoscaler.scale((db, broker))
            if address:
                supervisor.add("serve", "--host", address[0], "--port", str(address[1]))
                for command in ("scheduler", "relay", "dlq archive"):
                    supervisor.add(*command.split())
            names = [name + " (retired)" * (not supervisor.workers(name)) for name in consumers]
            for _ in range(10 * _START_SECONDS):
                if stop.is_set() or await _is_ready(supervisor, db, began, address):
                    break
                await wait_any(stop, timeout=0.1)
            else:
                log.warning("Not every process is ready yet. `fanline doctor` may say why.")
                names = []
        if names and not stop.is_set():
            on_ready(names)
        chores = [repeat(supervisor.restart_ended, FIRST_PAUSE), run_alerts(settings, stop)]
        if not address:  # Or else the scheduler runs it.
            chores.append(run_monitor(settings, stop))
        if reloading:
            from fanline.processes.reloading import keep_reloading

            chores.append(keep_reloading(reloading, supervisor, autoscaler))
        async with in_background(autoscaler.run(), *chores):
            await stop.wait()
        on_stop()
    finally:
        # A kill loses nothing either: what is unacknowledged goes back to its queue.
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, supervisor.kill)
        await supervisor.stop()


async def _is_ready(
    supervisor: Supervisor, db: Connection, began: datetime, address: tuple[str, int] | None
) -> bool:
    """Whether all but `serve` have sent a heartbeat, and something listens at `address`."""
    here = {"host": socket.gethostname(), "began": began}
    beating = {pid async for (pid,) in await db.execute(_BEATING, here)}
    for child in supervisor.children:
        # One that fails after a heartbeat may have met a bad event. Any other has said what is
        # wrong, and would say so again at every restart.
        if child.pid not in beating and (child.exit_code or 0) > 0:
            sys.exit(child.exit_code)
    if any(c.running and c.pid not in beating for c in supervisor.named(_WITH_HEARTBEAT)):
        return False
    with suppress(OSError):
        if address:
            socket.create_connection(address, timeout=1).close()
        return True
    return False
