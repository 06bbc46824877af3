"""Programs from conda-forge, installed once per user into the user's cache."""

import asyncio
import hashlib
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from fanline.errors import FanlineError

Report = Callable[[str], object]
"""Takes one line of progress."""


def quietly(line: str) -> None:
    """A `Report` for callers who show no progress."""


def install(name: str, specs: list[str], report: Report = quietly) -> Path:
    """Returns a prefix that holds `specs`, such as `["redis-server=8"]`, and what they need."""
    digest = hashlib.sha256("\n".join(sorted(specs)).encode()).hexdigest()[:8]
    cache = user_cache_path("fanline")
    # Installing writes the prefix into the files, so it cannot be built aside and renamed.
    prefix = cache / f"{name}-{digest}"
    complete = prefix / ".complete"
    if complete.exists():
        return prefix
    try:
        cache.mkdir(parents=True, exist_ok=True)
        report(f"Installing {' '.join(specs)} from conda-forge, once, into {prefix}")
        with FileLock(cache / f"{prefix.name}.lock"):
            if not complete.exists():
                shutil.rmtree(prefix, ignore_errors=True)
                # A thread of its own, because the caller's may be running an event loop.
                with ThreadPoolExecutor(1) as thread:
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
        megabytes = sum(package.size or 0 for package in packages) / 1e6
        report(f"Fetching {len(packages)} packages for {name} ({megabytes:.0f} MB)")
        await rattler.install(packages, prefix, show_progress=False)
    except Exception as error:  # rattler's errors share no base class.
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise FanlineError(
            f"Cannot install {' '.join(specs)} from conda-forge: {cause}. Check the network, and "
            "that conda-forge builds it for this platform."
        ) from error
