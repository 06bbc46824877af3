"""The buckets that the histograms of the relay and the worker share."""

from prometheus_client import disable_created_metrics

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300, 3600)
EVENTS = (1, 2, 5, 10, 25, 50, 100, 250, 500, 1000, 2000)

disable_created_metrics()  # type: ignore[no-untyped-call]
