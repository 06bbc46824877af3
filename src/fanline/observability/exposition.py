"""The body of `/metrics`."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from prometheus_client import REGISTRY, Metric, generate_latest

from fanline.observability.family import children_metrics
from fanline.settings import Settings

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


@dataclass(frozen=True)
class _Collected:
    metrics: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.metrics


async def scrape(settings: Settings, *, installation: bool, children: Path | None) -> bytes:
    """This process's metrics, or those of the `children` that report into that directory."""
    metrics = list(children_metrics(children) if children else REGISTRY.collect())
    if installation:
        from fanline.observability.installation import installation_metrics

        metrics += await installation_metrics(settings)
    return generate_latest(_Collected(metrics))
