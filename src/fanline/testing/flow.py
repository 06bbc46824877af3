"""The test's side of a flow. The servers and processes belong to a stage, in its own process.

That keeps fanline's top-level packages out of the test's process, where a project may have a
`consumers`, `migrations` or `operations` of its own.
"""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fanline.durations import Duration, to_seconds
from fanline.errors import FanlineError


class Stage:
    """Calls the methods of `fanline.testing.stage.Stage`, which cleans up when we are gone."""

    def __init__(self, directory: Path) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "fanline.testing.stage"],
            env=_environment(),
            cwd=directory,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # Ctrl-C is for pytest, which then closes us.
        )

    def call(self, method: str, **arguments: object) -> Any:
        assert self._process.stdin and self._process.stdout
        print(json.dumps([method, arguments]), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            raise FanlineError("fanline's test process has ended. Its captured output says why.")
        result, error = json.loads(line)
        if error:
            raise FanlineError(error)
        return result

    def close(self) -> None:
        self._process.communicate()


@dataclass(frozen=True)
class DeadLetter:
    id: int
    event_id: str | None
    event_type: str | None
    consumer: str | None
    reason: str
    error_type: str
    error: str
    attempts: int


class Flow:
    """The relay, the archiver and a worker of each consumer, which the first `drain` starts."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage

    def drain(self, timeout: Duration = 60) -> None:
        """Returns when each event that is due, and all that follows from it, is done or dead."""
        self._stage.call("drain", environment=_environment(), seconds=to_seconds(timeout))

    def dead_letters(self) -> list[DeadLetter]:
        """The open ones, as of the last `drain`."""
        fields = DeadLetter.__dataclass_fields__
        letters = self._stage.call("dead_letters")
        return [DeadLetter(*(letter[name] for name in fields)) for letter in letters]

    def replay(self, timeout: Duration = 60) -> None:
        """Replays the open dead letters, and drains."""
        self.command("dlq", "replay", "--all", "--yes")
        self.drain(timeout)

    def command(self, *arguments: str) -> str:
        """Runs `fanline` with these arguments, and returns its output."""
        return str(self._stage.call("command", arguments=arguments, environment=_environment()))


def _environment() -> dict[str, str]:
    """Ours, with the test's import path."""
    path = [str(Path(entry).resolve()) for entry in sys.path]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(path)}
