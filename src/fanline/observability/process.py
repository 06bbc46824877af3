"""Makes a long-running process observable, as far as its settings ask.

The children of `up` and `autoscale` each keep their metrics in a file, so that one address shows
them all. Each takes the lowest free number as its `replica`, so restarts add no series.
"""

import fcntl
import itertools
import os
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from prometheus_client import REGISTRY, Metric, write_to_textfile
from prometheus_client.parser import text_string_to_metric_families
from pydantic import Field

from fanline.observability import traces
from fanline.settings import EnvironmentSettings, Settings

_PARENTS = ("up", "autoscale")
_WRITE_SECONDS = 4
_STALE_SECONDS = 15


class MetricsSettings(EnvironmentSettings):
    metrics_port: Annotated[int, Field(ge=0, le=65535)] | None = None
    """0 picks a free one."""
    metrics_host: str = "127.0.0.1"
    metrics_directory: Path | None = None
    """`up` and `autoscale` set it for their children, which report there and open no port."""


@contextmanager
def observed(settings: Settings, name: str) -> Iterator[None]:
    own = MetricsSettings.load()
    directory = own.metrics_directory
    with ExitStack() as stack:
        if name in _PARENTS:
            temporary = TemporaryDirectory(prefix="fanline-metrics-", ignore_cleanup_errors=True)
            directory = Path(stack.enter_context(temporary))
            os.environ["FANLINE_METRICS_DIRECTORY"] = str(directory)
            stack.callback(os.environ.pop, "FANLINE_METRICS_DIRECTORY")
        elif traces.are_wanted():
            stack.enter_context(traces.exporting(name))
        if directory:
            threading.Thread(target=_keep_reporting, args=[directory, name], daemon=True).start()
        if own.metrics_port is not None and name != "serve" and not own.metrics_directory:
            from fanline.observability.endpoints import listening

            installation = name in ("scheduler", *_PARENTS)
            stack.enter_context(listening(settings, own, directory, installation))
        yield


def _keep_reporting(directory: Path, process: str) -> None:
    """Runs on a thread, so that a handler that blocks the event loop leaves no gap."""
    for replica in itertools.count():
        with (directory / f"{process}.{replica}.lock").open("a") as lock, suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            while True:
                with suppress(OSError):  # A full disk may pass.
                    write_to_textfile(str(directory / f"{process}.{replica}.prom"), REGISTRY)
                time.sleep(_WRITE_SECONDS)


def reported(directory: Path) -> Iterable[Metric]:
    merged: dict[str, Metric] = {}
    for file in sorted(directory.glob("*.prom")):
        process, _, replica = file.stem.rpartition(".")
        whose = {"process": process, "replica": replica}
        if time.time() - file.stat().st_mtime < _STALE_SECONDS:  # Or else it has ended or frozen.
            for own in text_string_to_metric_families(file.read_text("utf-8")):
                metric = merged.setdefault(own.name, Metric(own.name, own.documentation, own.type))
                metric.samples += [s._replace(labels=s.labels | whose) for s in own.samples]
    return merged.values()
