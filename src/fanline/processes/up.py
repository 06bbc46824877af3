"""`fanline up` and `fanline autoscale`: one process that runs the others."""

import asyncio
import signal
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from fanline import Consumer
from fanline.app import load_consumers
from fanline.embedded import Embedded
from fanline.errors import FanlineError, UsageError
from fanline.lifecycle import in_background, wait_any
from fanline.maintenance.alerts import run_alerts
from fanline.maintenance.alerts.webhook import AlertSettings
from fanline.maintenance.monitoring import run_monitor
from fanline.maintenance.monitoring.shedding import SheddingSettings
from fanline.migrations.runner import migrate
from fanline.postgres import database
from fanline.processes.autoscaler import (
    WORKERS_TURN,
    Autoscaler,
    AutoscaleSettings,
    Scaling,
    fanline_process,
)
from fanline.processes.children import Child
from fanline.processes.environment import load_settings
from fanline.processes.supervisor import Supervisor
from fanline.settings import Settings
from fanline.topology.declare import declare_app

Service = tuple[int, Sequence[str]]
"""Its turn to stop, and its arguments."""

_START_SECONDS = 60
_SCHEDULER = ("scheduler",)
_WITH_HEARTBEAT = ("consume ", "scheduler")
_SET_UP = "SELECT pid FROM fanline.workers WHERE host = %s AND started_at >= %s"


class RefusedToStart(FanlineError):
    """A child has said what is wrong, and would say so again at every restart."""

    def __init__(self, child: Child) -> None:
        super().__init__(f"`fanline {child.name}` {child.ending} as it started.")
        self.exit_code = child.exit_code or 1


def load_app(given: Settings) -> tuple[AutoscaleSettings, dict[str, Consumer]]:
    """Raises for a wrong setting now, before anything is started."""
    SheddingSettings.load()
    AlertSettings.load()
    tuning, consumers = AutoscaleSettings.load(), load_consumers(given.app)
    if not consumers:
        raise UsageError("FANLINE_APP names no consumer. Name one, or unset it.")
    return tuning, consumers


def services(host: str, port: int) -> list[Service]:
    """They stop in the order in which an event passes them, so each can hand on what it has."""
    return [
        (WORKERS_TURN - 2, ("serve", "--host", host, "--port", str(port))),
        (WORKERS_TURN - 2, _SCHEDULER),
        (WORKERS_TURN - 1, ("relay",)),
        (WORKERS_TURN + 1, ("dlq", "archive")),
    ]


def free_port(settings: Settings, host: str, port: int) -> int:
    """Raises what `fanline serve` would. For 0 it picks one, which serve keeps over restarts."""
    from fanline.web.server import listen

    with listen(settings, host, port) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def servers(given: Settings, report: Callable[[str], None]) -> Iterator[Settings]:
    """The user's own, or the embedded ones. Those that had to be started are stopped after."""
    embedded = Embedded(given.home)
    down = []
    if not given.database_url:
        down = [name for name, server in embedded.status().items() if not server.running]
    try:
        if not given.database_url:
            embedded.start(report=report)
        yield load_settings()
    finally:
        if down and embedded.exists:
            embedded.stop(*down, until_reaped=True)


async def prepare(settings: Settings, consumers: Mapping[str, Consumer]) -> None:
    async with database.connection(settings) as db:
        await migrate(db)
    # A restart must not undo an operator's `fanline consumers retire`.
    await declare_app(settings, consumers.values(), revive=False)


async def supervise(
    settings: Settings,
    stop: asyncio.Event,
    tuning: AutoscaleSettings,
    consumers: Mapping[str, Consumer],
    *,
    beside: Sequence[Service] = (),
    address: tuple[str, int] | None = None,
    on_ready: Callable[[list[Scaling]], None] = lambda _: None,
    on_stop: Callable[[], None] = lambda: None,
) -> None:
    """Runs autoscaled workers and the services `beside` them, until `stop` is set.

    It is ready when every worker is set up and something listens at `address`.
    """
    supervisor = Supervisor()
    autoscaler = Autoscaler(settings, tuning, consumers, supervisor)
    try:
        async with database.connection(settings) as db:
            [(began,)] = await (await db.execute("SELECT now()")).fetchall()
            scalings = await autoscaler.look_once()
            autoscaler.apply(scalings)
            for turn, arguments in beside:
                supervisor.add(fanline_process(settings, *arguments), stops_in_turn=turn)
            deadline = asyncio.get_running_loop().time() + _START_SECONDS
            while not stop.is_set() and asyncio.get_running_loop().time() < deadline:
                starting = _starting(supervisor.children, await _set_up(db, began))
                if not starting and (address is None or await _listens(*address)):
                    break
                await wait_any(stop, timeout=0.1)
        if not stop.is_set():
            on_ready(scalings)
        watching = [run_alerts(settings, stop)]
        if all(arguments != _SCHEDULER for _, arguments in beside):  # It has a monitor.
            watching.append(run_monitor(settings, stop))
        async with in_background(supervisor.run(), autoscaler.run(), *watching):
            await stop.wait()
        on_stop()
    finally:
        # A kill loses nothing either: what is unacknowledged goes back to its queue.
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, supervisor.kill)
        await supervisor.stop()


async def _set_up(db: database.Connection, since: object) -> set[int]:
    """The pids of the workers that have got as far as their first heartbeat."""
    rows = await (await db.execute(_SET_UP, [socket.gethostname(), since])).fetchall()
    return {pid for (pid,) in rows}


def _starting(children: list[Child], set_up: set[int]) -> bool:
    """Whether a worker is still setting up. One that died later may have met a bad event."""
    unproven = [child for child in children if child.pid not in set_up]
    for child in unproven:
        if (child.exit_code or 0) > 0:
            raise RefusedToStart(child)
    return any(child.running and child.name.startswith(_WITH_HEARTBEAT) for child in unproven)


async def _listens(host: str, port: int) -> bool:
    try:
        _, writer = await asyncio.open_connection(host, port)
    except OSError:
        return False
    writer.close()
    return True
