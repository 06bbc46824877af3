"""A release as a user has it: a command and a library."""

import asyncio
import json
import subprocess
import sys
import textwrap
from pathlib import Path

from tests.support.waiting import eventually

RELEASES = {
    "release-1": "fe861b8",
}
_CHECKOUT = Path(__file__).parents[2]


def install(commit, directory):
    """Returns the directory of its packages. It shares this environment's dependencies."""
    archive, site = directory / "source.tar", directory / "site"
    export = ["git", "-C", _CHECKOUT, "archive", "--prefix=source/", "--output", archive, commit]
    assert not subprocess.run(export).returncode, "It needs git's history: `git fetch --unshallow`."
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site]
    subprocess.run([*pip, archive], check=True)
    return site


class Release:
    """The one that is installed in `site`, or else this tree."""

    def __init__(self, name, pipeline, site=None):
        self.name, self.site, self._pipeline = name, site, pipeline
        self._command = site / "bin/fanline" if site else Path(sys.executable).with_name("fanline")
        self._started = []
        self.processes = {}
        """By command, such as "consume shop"."""

    def start(self, *commands):
        for command in commands:
            self.processes[command] = self._spawn([self._command, *command.split()])

    def start_script(self, file):
        return self._spawn([sys.executable, "-P", file])

    async def stop(self, *commands):
        stopping = [self.processes.pop(command) for command in commands]
        for process in stopping:
            process.terminate()
        for process in stopping:
            assert await exit_code(process) == 0, process.args

    def kill(self, command):
        process = self.processes.pop(command)
        process.kill()
        process.wait()

    async def cli(self, *arguments):
        """Returns what `--json` prints."""
        return await self._output([self._command, *arguments, "--json"])

    async def python(self, source):
        """Returns the JSON that it prints."""
        return await self._output([sys.executable, "-P", "-c", textwrap.dedent(source)])

    def close(self):
        for process, log_file in self._started:
            process.kill()
            process.wait()
            # pytest shows this only for a test that failed.
            print(f"--- {self.name}: {process.args[1:]}\n{log_file.read_text()[-3000:]}")

    def _options(self):
        path = {"PYTHONPATH": str(self.site)} if self.site else {}
        environment = self._pipeline.environment | path
        return {"env": environment, "cwd": self._pipeline.directory, "stdin": subprocess.DEVNULL}

    def _spawn(self, command):
        log_file = self._pipeline.directory / f"{self.name}-{len(self._started)}.log"
        with log_file.open("w") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, **self._options())
        self._started.append((process, log_file))
        return process

    async def _output(self, command):
        ended = await asyncio.to_thread(
            subprocess.run, command, capture_output=True, text=True, timeout=200, **self._options()
        )
        assert ended.returncode == 0, f"{command}\n{ended.stdout}\n{ended.stderr}"
        return json.loads(ended.stdout or "null")


async def exit_code(process):
    await eventually(lambda: process.poll() is not None)
    return process.returncode
