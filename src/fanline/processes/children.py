"""A `fanline` command as a child process that cannot outlive its parent."""

import asyncio
import ctypes
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path

from fanline.errors import FanlineError
from fanline.logs import log
from fanline.text import one_line

GRACE_SECONDS = 90
"""Longer than a handler's default time limit, so that a worker can finish its batch."""
_PR_SET_PDEATHSIG = 1
_LOG_TAIL_BYTES = 4096


class Child:
    """`Child("consume", "push", environment=...).start()`. It can be started again after its end.

    `environment` is all of its environment. The URLs go there, since anybody can read arguments.
    Without `log_file` it writes to our standard error.
    """

    def __init__(
        self,
        *arguments: str,
        environment: Mapping[str, str],
        directory: Path | None = None,
        log_file: Path | None = None,
    ) -> None:
        self.name = " ".join(arguments).partition(" --")[0]
        self._command = [sys.executable, "-P", "-m", "fanline", *arguments]
        self._environment, self._directory, self._log_file = environment, directory, log_file

    def start(self) -> "Child":
        """Call it on the main thread: Linux takes the end of the thread for that of the parent."""
        self.started_at = time.monotonic()
        try:
            with self._log_file.open("ab") if self._log_file else nullcontext(2) as output:
                self._process = subprocess.Popen(
                    self._command,
                    env=self._environment,
                    cwd=self._directory,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    # Ctrl-C then reaches the parent alone, which stops its children in order.
                    start_new_session=True,
                    preexec_fn=tie_to_parent(),
                )
        except OSError as error:
            raise FanlineError(f"Cannot start `fanline {self.name}`: {error}.") from error
        self.pid = self._process.pid
        return self

    @property
    def exit_code(self) -> int | None:
        """None until it has ended. A signal's number is negative."""
        return self._process.poll()

    @property
    def running(self) -> bool:
        return self.exit_code is None

    @property
    def ending(self) -> str:
        code = self.exit_code or 0
        return f"was killed by signal {-code}" if code < 0 else f"exited with {code}"

    @property
    def last_words(self) -> str:
        """The last line of its log file."""
        assert self._log_file is not None
        with self._log_file.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
            return one_line(file.read().decode(errors="replace").strip().rpartition("\n")[2], 500)

    def kill(self) -> None:
        """A crash: SIGKILL, for what it has started too. Returns when it is gone."""
        if self.running:
            os.killpg(self.pid, signal.SIGKILL)
            self._process.wait()

    async def wait(self, seconds: float) -> int | None:
        """Its exit code, or None if it still runs after that long."""
        deadline = time.monotonic() + seconds
        while self.running and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        return self.exit_code

    async def stop(self, grace: float = GRACE_SECONDS) -> int | None:
        """SIGTERM, and SIGKILL after `grace` or when cancelled. Returns its exit code."""
        try:
            self._process.send_signal(signal.SIGTERM)
            self._process.send_signal(signal.SIGCONT)
            if await self.wait(grace) is None:
                log.warning(
                    "A process did not stop and was killed", command=self.name, pid=self.pid
                )
        finally:
            self.kill()
        return self.exit_code


def peak_memory(pid: int) -> int:
    """The most resident bytes that a running process has had, or 0 if the system does not say."""
    with suppress(OSError):  # Not `ru_maxrss`, which a child inherits from its parent.
        if peak := re.search(rb"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_bytes()):
            return int(peak[1]) * 1024
    return 0


def tie_to_parent() -> Callable[[], None] | None:
    """What the child runs after the fork, so that it gets SIGTERM however its parent ends."""
    if sys.platform != "linux":
        return None
    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

    def tie() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # The parent's handler would swallow it.
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A shell's background job ignores it.
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))
        if os.getppid() != parent:  # It is too late already.
            os._exit(1)

    return tie
