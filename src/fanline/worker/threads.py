"""The threads that plain `def` handlers run in.

They are daemons, unlike an executor's, so that one that never returns cannot hold up an exit.
"""

import asyncio
import ctypes
import queue
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import copy_context
from types import TracebackType
from typing import Any

from fanline.django import connections as django_support
from fanline.errors import FanlineError

PATIENCE_SECONDS = 10
POLL_SECONDS = 0.1


class Interrupted(BaseException):
    """Ends an overdue handler. No Exception, so that its `except Exception` lets this pass."""


class Thread:
    """Runs calls one after another. Cancelling one interrupts it, and spoils the thread."""

    def __init__(self) -> None:
        self.spoiled = self.has_failed = False
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._interruptible = False
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._work, name="fanline-handler", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    async def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        loop, context, done = asyncio.get_running_loop(), copy_context(), asyncio.Event()
        result: Any = None
        failure: BaseException | None = None

        def run() -> None:
            nonlocal result, failure
            try:
                with self._lock:
                    if self.spoiled:
                        return
                    self._interruptible = True
                result = context.run(function, *arguments)
            except BaseException as error:
                failure = error
            with self._lock:
                self._interruptible = False
            with suppress(RuntimeError):  # The loop is closed.
                loop.call_soon_threadsafe(done.set)

        self._calls.put(run)
        try:
            await done.wait()
        except asyncio.CancelledError as cancelled:
            frames = self._frames()
            self._interrupt()
            raise cancelled.with_traceback(frames) from None
        if failure is not None:
            raise failure
        return result

    def finish(self, last: Callable[[], object] | None = None) -> None:
        """Has the thread end, after whatever it is running and `last`."""
        self._calls.put(last)
        self._calls.put(None)

    def _work(self) -> None:
        while True:
            with suppress(Interrupted):  # It may come a moment after its call has ended.
                if (call := self._calls.get()) is None:
                    return django_support.close_connections()
                call()

    def _interrupt(self) -> None:
        """Takes effect at the thread's next line of Python, so not inside a blocking call."""
        with self._lock:
            self.spoiled = True
            if self._interruptible:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(Interrupted)
                )

    def _frames(self) -> TracebackType | None:
        """Where the thread is, for the dead letter."""
        frames, frame = None, sys._current_frames().get(self._thread.ident or 0)
        while frame and frame.f_code is not Thread._work.__code__:
            frames = TracebackType(frames, frame, frame.f_lasti, frame.f_lineno or 0)
            frame = frame.f_back
        return frames


class Threads:
    """One handler's threads. They start on demand, so its runner's limit is theirs too."""

    def __init__(self, handler: str) -> None:
        self._handler = handler
        self._idle: list[Thread] = []
        self._overdue: list[Thread] = []
        self._gave_up = False

    @property
    def stuck(self) -> int:
        """How many ran past their time limit, and still run."""
        self._overdue = [thread for thread in self._overdue if thread.alive]
        return len(self._overdue)

    async def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        thread = self.take()
        try:
            return await thread.call(django_support.like_a_request, function, *arguments)
        except Exception:
            thread.has_failed = True
            raise
        finally:
            self.give_back(thread)

    def take(self) -> Thread:
        return self._idle.pop() if self._idle else Thread()

    def give_back(self, thread: Thread, if_spoiled: Callable[[], object] | None = None) -> None:
        if thread.spoiled:
            thread.finish(if_spoiled)
            self._overdue.append(thread)
        elif thread.has_failed:  # Whatever it keeps for itself may be broken.
            thread.finish()
        else:
            self._idle.append(thread)

    async def until_fewer_stuck(self, limit: int, stop: asyncio.Event) -> None:
        """Stops the worker if they stay stuck: only the end of its process can end them."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self.stuck >= limit and not stop.is_set():
            if time.monotonic() > deadline:
                self._gave_up = True
                stop.set()
            await asyncio.sleep(POLL_SECONDS)

    @asynccontextmanager
    async def lifespan(self, _pool: object) -> AsyncIterator[None]:
        try:
            yield
        finally:
            while self._idle:
                self._idle.pop().finish()
        if self._gave_up:
            raise FanlineError(
                f"The threads of {self._handler} are stuck past its time limit, so this worker "
                "has stopped. Start it again, and give the handler's blocking calls a timeout."
            )
