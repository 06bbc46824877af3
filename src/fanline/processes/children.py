"""A `fanline` command as a child process that cannot outlive its parent."""

import asyncio
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from fanline.errors import FanlineError
from fanline.text import one_line

GRACE_SECONDS = 90
"""Longer than a handler's default time limit, so that a worker can finish its batch."""
_PR_SET_PDEATHSIG = 1
_LOG_TAIL_BYTES = 4096


class Child:
    """`Child("consume", "push", environment=...)`. It can be started again after it has ended.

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
        self._environment = environment
        self._directory = directory
        self._log_file = log_file
        self._process: subprocess.Popen[bytes] | None = None
        self._peak_memory = 0

    def start(self) -> "Child":
        """Call it on the main thread: Linux takes the end of the thread for that of the parent."""
        assert not self.running
        try:
            with ExitStack() as stack:
                output = stack.enter_context(self._log_file.open("ab")) if self._log_file else 2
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
        return self

    @property
    def pid(self) -> int:
        """That of its latest run."""
        assert self._process is not None
        return self._process.pid

    @property
    def exit_code(self) -> int | None:
        """None until it has ended. A signal's number is negative."""
        return self._process.poll() if self._process else None

    @property
    def running(self) -> bool:
        return self._process is not None and self.exit_code is None

    @property
    def ending(self) -> str:
        """How it ended, such as "was killed by signal 9"."""
        code = self.exit_code or 0
        return f"was killed by signal {-code}" if code < 0 else f"exited with {code}"

    @property
    def peak_memory(self) -> int:
        """Resident bytes, over all runs. Of one that ended by itself, as of the last look."""
        if self.running:
            self._peak_memory = max(self._peak_memory, peak_memory(self.pid))
        return self._peak_memory

    @property
    def last_words(self) -> str:
        """The last line of its log file."""
        if self._log_file is None:
            return ""
        with self._log_file.open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
            return one_line(log.read().decode(errors="replace").strip().rpartition("\n")[2], 500)

    def send(self, number: signal.Signals) -> None:
        if self._process and self.running:
            self._peak_memory = self.peak_memory
            self._process.send_signal(number)

    def kill(self) -> None:
        """A crash: SIGKILL, for what it has started too. Returns when it is gone."""
        if self._process and self.running:
            self._peak_memory = self.peak_memory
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
            self.send(signal.SIGTERM)
            self.send(signal.SIGCONT)
            await self.wait(grace)
        finally:
            self.kill()
        return self.exit_code


def peak_memory(pid: int) -> int:
    """The most resident bytes that a running process has had, or 0 if the system does not say."""
    # Not `ru_maxrss`, which a child inherits from its parent.
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_bytes().splitlines():
            if line.startswith(b"VmHWM:"):
                return int(line.split()[1]) * 1024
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
