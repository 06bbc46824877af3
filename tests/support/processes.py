"""Starts `fanline` commands as processes, by the fork server where that makes no difference."""

import os
import pickle
import select
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

FANLINE = [sys.executable, "-P", "-m", "fanline"]
# The interpreter or a library reads these as it loads, so a forked process would ignore a change.
_READ_AT_START = ("PYTHON", "LANG", "LC_", "TZ", "TERM", "COLUMNS", "FORCE_COLOR", "NO_COLOR")


def _read_at_start(environment):
    return {name: value for name, value in environment.items() if name.startswith(_READ_AT_START)}


_SERVERS_ENVIRONMENT = dict(os.environ)


def start(arguments, environment, directory, out, err, constants, *, fork=True):
    """Returns a `subprocess.Popen` or a `Forked`, in a session of its own."""
    if fork and _read_at_start(environment) == _read_at_start(_SERVERS_ENVIRONMENT):
        return Forked((arguments, environment, directory, constants), out, err)
    assert not constants, "Only a forked command can have its constants shortened."
    return subprocess.Popen(
        [*FANLINE, *arguments],
        env=environment,
        cwd=directory,
        stdin=subprocess.DEVNULL,
        stdout=out,
        stderr=err,
        start_new_session=True,
    )


def kill(process):
    """A crash: SIGKILL, for its process group too. Returns when it is gone."""
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class Forked:
    """A child of the fork server. Its pid and then its exit code arrive on a pipe."""

    def __init__(self, request, out, err):
        self._replies, theirs = os.pipe()
        requests, _ = _fork_server()
        socket.send_fds(requests, [pickle.dumps(request)], [theirs, out.fileno(), err.fileno()])
        os.close(theirs)
        self.pid = int(os.read(self._replies, 12))
        self.returncode = None

    def poll(self):
        return self.wait(0)

    def wait(self, timeout=None):
        if self.returncode is None and select.select([self._replies], [], [], timeout)[0]:
            self.returncode = int(os.read(self._replies, 12))
            os.close(self._replies)
        return self.returncode


@cache
def _fork_server():
    """It ends, and kills its children, when this process closes the socket by ending."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        server = subprocess.Popen(
            [
                sys.executable,
                "-P",
                Path(__file__).with_name("fork_server.py"),
                str(theirs.fileno()),
            ],
            env=_SERVERS_ENVIRONMENT,
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
    return ours, server
