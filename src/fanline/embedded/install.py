"""Programs from conda-forge, installed once per user into the user's cache."""

import asyncio
import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from fanline.errors import FanlineError

Report = Callable[[str], object]
"""Takes one line of progress."""
_PROGRESS_SECONDS = 2


def quietly(line: str) -> None:
    """A `Report` for callers who show no progress."""


@contextmanager
def locked(file: Path) -> Iterator[None]:
    with file.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def install(name: str, specs: list[str], report: Report = quietly) -> Path:
    """Returns a prefix that holds `specs`, such as `["redis-server=8"]`, and what they need."""
    digest = hashlib.sha256("\n".join(sorted(specs)).encode()).hexdigest()[:8]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fanline").expanduser()
    # Installing writes the prefix into the files, so it cannot be built aside and renamed.
    prefix = cache / f"{name}-{digest}"
    complete = prefix / ".complete"
    if complete.exists():
        return prefix
    try:
        cache.mkdir(parents=True, exist_ok=True)
        report(f"Installing {' '.join(specs)} from conda-forge, once, into {prefix}")
        # A thread of its own, because the caller's may be running an event loop.
        with locked(cache / f"{prefix.name}.lock"), ThreadPoolExecutor(1) as thread:
            if not complete.exists():
                shutil.rmtree(prefix, ignore_errors=True)
                thread.submit(asyncio.run, _download(name, specs, prefix, report)).result()
                complete.touch()
    except OSError as error:
        raise FanlineError(
            f"Cannot install {name} into {cache}: {error}. Make room there, or set "
            "XDG_CACHE_HOME to a directory that you can write to."
        ) from error
    return prefix


async def _download(name: str, specs: list[str], prefix: Path, report: Report) -> None:
    import rattler

    try:
        packages = await rattler.solve(
            ["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect()
        )
        size = f"{len(packages)} packages ({sum(p.size or 0 for p in packages) / 1e6:.0f} MB)"
        installing = asyncio.create_task(rattler.install(packages, prefix, show_progress=False))
        while not installing.done():
            # Each package leaves its record there once it is in place.
            report(f"Installing {name}: {len(list(prefix.glob('conda-meta/*.json')))} of {size}")
            await asyncio.wait([installing], timeout=_PROGRESS_SECONDS)
        await installing
    except Exception as error:  # rattler's errors share no base class.
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise FanlineError(
            f"Cannot install {' '.join(specs)} from conda-forge: {cause}. Check the network, and "
            "that conda-forge builds it for this platform."
        ) from error
