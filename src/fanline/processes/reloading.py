"""`up --reload`: restarts what runs the app's code whenever a Python file is saved."""

import asyncio
import importlib.util
import sys
from pathlib import Path

import watchfiles

from fanline.logs import log
from fanline.maintenance.housekeeping import HOUSEKEEPING
from fanline.processes.autoscaler import Autoscaler
from fanline.processes.supervisor import Supervisor
from fanline.text import one_line

_LIST_CONSUMERS = """
import sys
from fanline.app import load_consumers
from fanline.errors import FanlineError
try:
    names = list(load_consumers(sys.argv[1:]))
except FanlineError as error:
    sys.exit(str(error))
print("\\n", *names)
"""


async def keep_reloading(
    entries: tuple[str, ...], supervisor: Supervisor, autoscaler: Autoscaler
) -> None:
    """It watches the working directory, and those of the app's files outside it."""
    folders = {Path.cwd(), *(Path(e).resolve().parent for e in entries if e.endswith(".py"))}
    saves = watchfiles.awatch(
        *folders,
        watch_filter=watchfiles.PythonFilter(),
        debounce=400,
        ignore_permission_denied=True,
    )
    listing: asyncio.Task[None] | None = None
    try:
        async for changes in saves:
            for _, path in changes:  # A .pyc looks fresh if the file's size and second match.
                Path(importlib.util.cache_from_source(path)).unlink(missing_ok=True)
            log.info("Reloading", changed=sorted({path for _, path in changes}))
            own = supervisor.workers(HOUSEKEEPING)
            supervisor.replace([each for each in supervisor.named("consume") if each not in own])
            if listing:
                listing.cancel()
            listing = asyncio.create_task(_follow_the_app(entries, supervisor, autoscaler))
    finally:
        if listing:
            listing.cancel()


async def _follow_the_app(
    entries: tuple[str, ...], supervisor: Supervisor, autoscaler: Autoscaler
) -> None:
    """Consumers and jobs may have come or gone. The workers go first, since a person waits."""
    await asyncio.sleep(2)
    pipe = asyncio.subprocess.PIPE
    command = (sys.executable, "-P", "-c", _LIST_CONSUMERS, *entries)
    process = await asyncio.create_subprocess_exec(*command, stdout=pipe, stderr=pipe)
    out, err = (text.decode(errors="replace").strip() for text in await process.communicate())
    if process.returncode:
        log.error("The app does not load. Save it again.", error=one_line(err.rpartition("\n")[2]))
    else:
        autoscaler.adopt(out.rpartition("\n")[2].split())
        supervisor.replace(supervisor.named("scheduler"))
