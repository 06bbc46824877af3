"""When a worker that cannot end a handler takes itself down, and when it must not."""

import signal
import subprocess
import sys

PROGRAM = """
import asyncio, os, signal, subprocess, sys, time
from fanline.worker import time_limit
from fanline.lifecycle import in_background

time_limit._LAST_RESORT_SECONDS = 1

async def handler():
    exec(sys.argv[1])

async def main():
    limit = time_limit.TimeLimit(1)
    async with in_background(limit.watch()):
        for _ in range(int(sys.argv[2])):
            await asyncio.sleep(0.01)
            await limit.call(1, handler)

asyncio.run(main())
"""
DEAF = "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM]); time.sleep(999)"
FREEZE = "subprocess.Popen('kill -STOP $PPID; sleep 4; kill -CONT $PPID', shell=True).wait()"
CASES = [
    (DEAF, 1, -signal.SIGVTALRM),
    ("sum(range(10**15))", 1, -signal.SIGVTALRM),  # It holds the GIL and checks no signal.
    ("time.sleep(0.5)", 8, 0),
    (FREEZE, 1, 0),
]


def test_only_a_handler_that_cannot_be_interrupted_ends_the_process():
    """The cases mostly wait, so they run side by side."""
    commands = [[sys.executable, "-c", PROGRAM, code, str(calls)] for code, calls, _ in CASES]
    processes = [subprocess.Popen(command, stderr=subprocess.PIPE) for command in commands]
    stacks = [b"in handler" in process.communicate()[1] for process in processes]
    assert [process.returncode for process in processes] == [code for *_, code in CASES]
    assert stacks == [bool(code) for *_, code in CASES]
