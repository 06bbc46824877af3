"""The figures of all rounds: their medians and spread, and how they stand against the targets."""

from collections import defaultdict
from statistics import median

from benchmarks.compare.contenders import CONTENDERS
from benchmarks.compare.measured import Measured, rounded
from benchmarks.figures import Figure
from fanline.cli.output import print_table

LIBRARIES = ("celery", "dramatiq", "faststream")
UNITS = {
    "pipeline": "posts/s",
    "light": "events/s",
    "latency_p50": "ms",
    "latency_p99": "ms",
    "external": "calls/s",
    "retry": "events/s",
    "http": "posts/s",
}
# The workload, whose best figure fanline is held against, and the least ratio.
_TARGETS = (
    ("pipeline", LIBRARIES, 8),
    ("pipeline", ("faststream_batched",), 1),
    ("pipeline", ("ceiling",), 0.6),
    ("light", LIBRARIES, 15),
    ("latency_p50", LIBRARIES, 1),
    ("latency_p99", LIBRARIES, 1),
    ("external", LIBRARIES, 2),
    ("http", ("fastapi",), 1.5),
)
_RETRY_SHARE_OF_LIGHT = 0.2


class Results:
    def __init__(self) -> None:
        self.rounds: dict[str, dict[str, list[float]]] = defaultdict(dict)
        """By workload, then by contender."""
        self.runs: dict[tuple[str, str], list[Measured]] = defaultdict(list)
        self.faults: list[str] = []

    def add(self, contender: str, measured: Measured) -> None:
        for workload, figure in measured.figures.items():
            known = self.rounds[workload]
            known.setdefault(contender, []).append(figure)
            self.rounds[workload] = {name: known[name] for name in CONTENDERS if name in known}
            self.runs[workload, contender].append(measured)

    def medians(self) -> dict[str, dict[str, float]]:
        return {
            workload: {name: round(median(figures), 2) for name, figures in by_name.items()}
            for workload, by_name in self.rounds.items()
        }

    def against_targets(self) -> list[Figure]:
        """Leaves out a target for which a contender has no figure."""
        medians, figures = self.medians(), []
        for workload, rivals, least in _TARGETS:
            known = medians.get(workload, {})
            if {"fanline", *rivals} <= known.keys():
                is_time = UNITS[workload] == "ms"
                best = (min if is_time else max)(rivals, key=known.__getitem__)
                ratio = (known["fanline"] / known[best]) ** (-1 if is_time else 1)
                name = f"{workload} against {best}"
                figures.append(Figure(name, ratio, "times as fast", at_least=least))
        retry, light = (medians.get(each, {}).get("fanline") for each in ("retry", "light"))
        if retry and light:
            least = _RETRY_SHARE_OF_LIGHT
            figures.append(Figure("retry against light", retry / light, "times", at_least=least))
        return figures

    def print_table(self) -> None:
        rows = [
            (
                workload,
                name,
                f"{rounded(median(figures))} {UNITS[workload]}",
                _spread(figures),
                str(sum(run.disturbed for run in self.runs[workload, name]) or ""),
            )
            for workload, by_name in self.rounds.items()
            for name, figures in by_name.items()
        ]
        print_table(("workload", "contender", "median", "spread", "disturbed runs"), rows)


def _spread(figures: list[float]) -> str:
    return f"{rounded(min(figures))} to {rounded(max(figures))}" if len(figures) > 1 else ""
