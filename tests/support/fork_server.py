"""Imports fanline once, and forks a process for each command that a test asks for.

A command then starts in milliseconds, and still has its own environment, directory, output,
signals and exit code. `tests.support.processes` runs this file and talks to it.
"""

import atexit
import gc
import importlib
import os
import pickle
import pkgutil
import signal
import socket
import sys
from contextlib import suppress

# What the commands share. The worker and the relay are left out, since each registers its metrics.
PRELOADED = """
    aio_pika aiohttp cronsim fastapi httpx jwt pika prometheus_client redis.asyncio rich.progress
    uvicorn uvloop
    fanline.app fanline.cli.app fanline.cli.running fanline.consumer fanline.emitting
    fanline.observability.process fanline.processes.environment fanline.topology.declare
"""


def serve(requests):
    """Returns in each child, with its request. The server itself exits when the tests have."""
    replies = {}

    def reap(*_):
        for pid in list(replies):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                tell(replies[pid], os.waitstatus_to_exitcode(status))
                os.close(replies.pop(pid))

    signal.signal(signal.SIGCHLD, reap)
    while True:
        request, descriptors, _, _ = socket.recv_fds(requests, 1 << 20, 3)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        if not request:
            for pid in replies:
                os.killpg(pid, signal.SIGKILL)
            os._exit(0)
        reply, out, err = descriptors
        if pid := os.fork():
            replies[pid] = reply
        else:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.setsid()
            tell(reply, os.getpid())
            os.dup2(out, 1)
            os.dup2(err, 2)
            for descriptor in (reply, *replies.values(), requests.detach()):
                os.close(descriptor)
        os.close(out)
        os.close(err)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        if not pid:
            return pickle.loads(request)


def tell(reply, number):
    with suppress(BrokenPipeError):
        os.write(reply, b"%11d\n" % number)


def run(arguments, environment, directory, constants):
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv[1:] = arguments
    for name, value in constants.items():
        owner, _, attribute = name.rpartition(".")
        getattr(pkgutil.resolve_name(owner), attribute)  # A misspelt name fails here.
        setattr(pkgutil.resolve_name(owner), attribute, value)
    importlib.import_module("fanline.cli.app").main()


def exit_at_once():
    """The last exit hook. It spares the interpreter's teardown, which outlasts most commands."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(exit_code)


if __name__ == "__main__":
    exit_code = 1
    atexit.register(exit_at_once)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    for module in PRELOADED.split():
        with suppress(ModuleNotFoundError):  # A stale name costs only time.
            importlib.import_module(module)
    gc.freeze()
    try:
        run(*serve(socket.socket(fileno=int(sys.argv[1]))))
    except SystemExit as ending:
        exit_code = ending.code or 0
