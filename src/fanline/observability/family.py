"""The metrics of the children of `up` and `autoscale`, so that one address shows them all.

Each child keeps a file in a private directory. It takes the lowest free number as its `replica`,
so restarts and scaling add no series.
"""

import itertools
import os
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout
from prometheus_client import REGISTRY, Metric

_VARIABLE = "FANLINE_METRICS_DIRECTORY"
_WRITE_SECONDS = 4
_STALE_SECONDS = 15

_Sample = tuple[str, dict[str, str], float | str]
_Report = list[tuple[str, str, str, list[_Sample]]]


@contextmanager
def as_parent() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="fanline-metrics-", ignore_cleanup_errors=True) as path:
        os.environ[_VARIABLE] = path
        try:
            yield Path(path)
        finally:
            del os.environ[_VARIABLE]


@contextmanager
def as_child(directory: Path, process: str) -> Iterator[None]:
    """Reports from a thread, so that a handler that blocks the event loop leaves no gap."""
    ended = threading.Event()

    def keep_reporting() -> None:
        while not ended.is_set():
            with suppress(OSError), _free_replica(directory, process) as replica:
                file = directory / f"{process}.{replica}.json"
                while not ended.is_set():
                    _write(file, {"process": process, "replica": str(replica)})
                    ended.wait(_WRITE_SECONDS)
                file.unlink()
            ended.wait(_WRITE_SECONDS)  # A full disk must not stop the work.

    reporter = threading.Thread(target=keep_reporting, name="metrics", daemon=True)
    reporter.start()
    try:
        yield
    finally:
        ended.set()
        reporter.join()


def children_metrics(directory: Path) -> Iterable[Metric]:
    merged: dict[str, Metric] = {}
    for file in sorted(directory.glob("*.json")):
        with suppress(FileNotFoundError):
            if time.time() - file.stat().st_mtime > _STALE_SECONDS:  # Killed, or frozen.
                continue
            for name, text, kind, samples in msgspec.json.decode(file.read_bytes(), type=_Report):
                metric = merged.setdefault(name, Metric(name, text, kind))
                for sample, labels, value in samples:
                    metric.add_sample(sample, labels, float(value))
    return merged.values()


@contextmanager
def _free_replica(directory: Path, process: str) -> Iterator[int]:
    for replica in itertools.count():
        with suppress(Timeout), FileLock(directory / f"{process}.{replica}.lock", timeout=0):
            yield replica
            return


def _write(file: Path, whose: dict[str, str]) -> None:
    # Values go as text, since JSON has neither NaN nor infinity.
    report: _Report = [
        (
            metric.name,
            metric.documentation,
            metric.type,
            [(each.name, each.labels | whose, str(each.value)) for each in metric.samples],
        )
        for metric in REGISTRY.collect()
    ]
    draft = file.with_suffix(".draft")
    draft.write_bytes(msgspec.json.encode(report))
    draft.replace(file)
