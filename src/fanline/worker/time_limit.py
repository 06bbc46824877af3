"""Ends a handler that runs too long, whether it waits or blocks the event loop.

A waiting handler is cancelled. A blocking one is interrupted by SIGALRM, which fires only while
the loop stands still. One that even ignores signals takes the process down, and its event is then
found like any other that crashes a worker.
"""

import asyncio
import faulthandler
import math
import os
import signal
import threading
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType, TracebackType

from fanline.errors import TimeLimitExceeded
from fanline.lifecycle import wait_any
from fanline.worker import signals

LONGEST_BLOCK_SECONDS = 60
"""However long the handler's limit: beyond this the broker would miss the heartbeats."""
_TICK_SECONDS = 0.25
_IDLE_TICK_SECONDS = 5  # Well within the last resort.
# psycopg takes up to 5 s to cancel a query.
_CANCEL_SECONDS = 7
_LAST_RESORT_SECONDS = 15
_STDERR = 2
_EXCEEDED = "The handler ran past its time limit of {:g} s."


class Abandoned(TimeLimitExceeded):
    """The handler ignored its cancellation and is still running."""


class _Interrupted(BaseException):
    """No Exception, so that a handler's `except Exception` does not swallow it."""


@dataclass(slots=True)
class _Call:
    deadline: float = math.inf
    """On the clock of `TimeLimit._now`."""


_running: ContextVar[_Call | None] = ContextVar("fanline_call", default=None)


class _LastResort:
    """Prints every stack and ends the process, unless it is put off in time.

    Neither of its clocks runs while the process is frozen. A thread counts seconds, and for code
    that holds the GIL the kernel counts CPU time.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._waited = 0
        self._ended = threading.Event()

    def __enter__(self) -> None:
        faulthandler.register(signal.SIGVTALRM, file=_STDERR, chain=True)
        threading.Thread(target=self._count, daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        faulthandler.unregister(signal.SIGVTALRM)

    def put_off(self) -> None:
        self._waited = 0
        signal.setitimer(signal.ITIMER_VIRTUAL, self._seconds)

    def _count(self) -> None:
        while not self._ended.wait(1):
            self._waited += 1
            if self._waited > self._seconds:
                os.kill(os.getpid(), signal.SIGVTALRM)


class TimeLimit:
    def __init__(self, longest_timeout: float) -> None:
        longest_block = min(longest_timeout, LONGEST_BLOCK_SECONDS)
        self._last_resort = _LastResort(longest_block + _LAST_RESORT_SECONDS)
        self._loop_seen = self._accounted = time.monotonic()
        self._stalled = 0.0
        self._blocker: _Call | None = None
        self._next_tick = math.inf
        self._calls = 0
        self._is_idle, self._called = False, asyncio.Event()
        self._abandoned: set[asyncio.Task[BaseException | None]] = set()

    async def watch(self) -> None:
        """Keeps putting the alarms off. Runs in the main thread."""
        previous = signal.signal(signal.SIGALRM, self._on_stall)
        restore_signals = signals.snapshot()
        try:
            with self._last_resort:
                while True:
                    if self._blocker:  # For the time since the last alarm.
                        self._charge_stall(self._blocker)
                        self._blocker = None
                    restore_signals()
                    self._is_idle = not (self._calls or self._abandoned or self._called.is_set())
                    self._called.clear()
                    if self._is_idle:
                        self._put_off(_IDLE_TICK_SECONDS)
                        await wait_any(self._called, timeout=_IDLE_TICK_SECONDS)
                    else:
                        self._put_off(_TICK_SECONDS)
                        await asyncio.sleep(_TICK_SECONDS)
        finally:
            self._next_tick, self._is_idle = math.inf, False
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, previous)

    def _put_off(self, seconds: float) -> None:
        self._last_resort.put_off()
        self._loop_seen = self._accounted = time.monotonic()
        self._next_tick = self._loop_seen + seconds
        signal.setitimer(signal.ITIMER_REAL, seconds + _TICK_SECONDS, _TICK_SECONDS)

    async def call(
        self, timeout: float, function: Callable[..., Awaitable[object]], *arguments: object
    ) -> BaseException | None:
        """Returns what the handler raised, or None."""
        self._called.set()
        if self._is_idle:  # The handler may block before `watch` has its turn.
            self._is_idle = False
            self._put_off(_TICK_SECONDS)
        call = _Call()
        loop = asyncio.get_running_loop()
        ended: asyncio.Future[None] = loop.create_future()
        timer: asyncio.TimerHandle | None = None

        def end() -> None:
            if not ended.done():
                ended.set_result(None)

        def end_if_overdue() -> None:
            nonlocal timer
            if (left := call.deadline - self._now()) > 0:
                timer = loop.call_later(left, end_if_overdue)
            else:
                end()

        async def run() -> BaseException | None:
            try:
                # Heartbeats go out between handlers that block the loop.
                while time.monotonic() > self._next_tick + _TICK_SECONDS:
                    await asyncio.sleep(0)
                call.deadline = self._now() + timeout
                end_if_overdue()
                _running.set(call)
                await function(*arguments)
            except BaseException as error:  # Also sys.exit(), which must not end the worker.
                return error
            finally:
                end()
            return None

        task = loop.create_task(run())
        self._calls += 1
        try:
            await ended
        finally:
            self._calls -= 1
            if timer:
                timer.cancel()
            overdue = task.cancel()
        if overdue:
            await asyncio.wait([task], timeout=_CANCEL_SECONDS)
            if not task.done():
                self._abandoned.add(task)
                task.add_done_callback(self._abandoned.discard)
                return Abandoned(_EXCEEDED.format(timeout))
        error = asyncio.CancelledError() if task.cancelled() else task.result()
        if overdue or type(error) is _Interrupted:
            # The traceback shows where the handler was stuck.
            frames = None if error is None else _handlers_frames(error)
            return TimeLimitExceeded(_EXCEEDED.format(timeout)).with_traceback(frames)
        return error

    def _now(self) -> float:
        """Stands still while the loop does, so that a blocker's neighbours lose no time."""
        return time.monotonic() - self._stalled

    def _charge_stall(self, blocker: _Call) -> None:
        now = time.monotonic()
        stalled, self._accounted = now - self._accounted, now
        self._stalled += stalled
        blocker.deadline -= stalled

    def _on_stall(self, _signal: int, _frame: FrameType | None) -> None:
        blocker = _running.get()
        self._blocker = blocker or _Call()
        self._charge_stall(self._blocker)
        if blocker:
            now = time.monotonic()
            if blocker.deadline <= self._now() or now - self._loop_seen > LONGEST_BLOCK_SECONDS:
                if blocker.deadline > self._now() - 1:  # Not for one that keeps catching it.
                    self._last_resort.put_off()
                self._loop_seen = now
                raise _Interrupted


def _handlers_frames(error: BaseException) -> TracebackType | None:
    """Without the signal handler's own frame, which would hide the place."""
    frame = error.__traceback__
    while frame and frame.tb_next:
        if frame.tb_next.tb_frame.f_code is TimeLimit._on_stall.__code__:
            frame.tb_next = None
        frame = frame.tb_next
    return error.__traceback__
