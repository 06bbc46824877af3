"""The figures of all rounds: their medians and spread, and how they stand against the targets."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median

from benchmarks.compare.contenders import CONTENDERS, LIBRARIES, ON_POSTGRES
from benchmarks.compare.footprint import KINDS
from benchmarks.compare.measured import Measured, rounded
from benchmarks.figures import Figure
from fanline.cli.output import print_table

UNITS = {
    "pipeline": "posts/s",
    "light": "events/s",
    "latency_p50": "ms",
    "latency_p99": "ms",
    "latency_sql_p50": "ms",
    "latency_sql_p99": "ms",
    "latency_silence": "ms",
    "bystanders": "events/s",
    "writers": "times",
    "writers_commits": "commits/s",
    "external": "calls/s",
    "retry": "events/s",
    "http": "posts/s",
    "ordered": "events/s",
    "one_key": "events/s",
    "keyed_emit": "times",
    "beside_held": "times",
    "held_memory": "times",
    "held_drain": "events/s",
    "timer_emit": "times",
    "timer_cancel": "times",
    "timer_late": "ms",
    "rate_least": "%",
    "rate_most": "%",
    "end_to_end": "events/s",
    "between_services": "events/s",
    "end_to_end_p50": "ms",
    "between_p50": "ms",
    "receipts": "for 100 events",
    "receipts_slow": "for 100 events",
    "receipts_idle": "a second",
}
# The workload, whose best figure fanline is held against, and the least ratio.
_TARGETS = (
    ("pipeline", LIBRARIES, 15),
    ("pipeline", ("faststream_batched",), 4),
    ("pipeline", ("ceiling",), 0.75),
    ("end_to_end", LIBRARIES, 15),
    ("end_to_end", ON_POSTGRES, 5),
    ("light", LIBRARIES, 15),
    ("latency_p50", LIBRARIES, 1),
    ("latency_p99", LIBRARIES, 1),
    ("latency_sql_p50", LIBRARIES, 1),
    ("latency_sql_p99", LIBRARIES, 1),
    ("latency_silence", LIBRARIES, 1),
    ("external", LIBRARIES, 3),
    ("http", ("fastapi",), 1.5),
    ("between_services", LIBRARIES, 8),
)
_IN_EVERY_ROUND = ("light", "latency_p50", "latency_p99", "latency_sql_p50", "latency_sql_p99")
# A rival's latency does not depend on how its event was written, so it is measured once.
_RIVALS_ROW = {"latency_sql_p50": "latency_p50", "latency_sql_p99": "latency_p99"}
# As `_TARGETS`, against the figures of `light`.
_AGAINST_LIGHT = (
    ("retry", ("fanline",), 0.2),
    ("ordered", ("fanline",), 0.5),
    ("ordered", LIBRARIES, 8),
)
_AT_LEAST = {"writers": 0.9, "one_key": 2000, "keyed_emit": 0.7, "beside_held": 0.8}
_AT_LEAST |= {"rate_least": 95}
_AT_MOST = {"timer_emit": 1.5, "timer_cancel": 1.5, "timer_late": 1000, "rate_most": 100}
_AT_MOST |= {"receipts": 1, "receipts_slow": 1, "receipts_idle": 1}
# Two of fanline's own figures, and the most and the least of their ratio.
_OWN_RATIOS = (
    ("bystanders", "end_to_end", None, 0.8),
    ("between_services", "end_to_end", None, 0.5),
    ("between_p50", "end_to_end_p50", 3, None),
)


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
            workload: {name: round(median(figures), 3) for name, figures in by_name.items()}
            for workload, by_name in self.rounds.items()
        }

    def against_targets(self) -> list[Figure]:
        """Leaves out a target for which a contender has no figure."""
        medians = self.medians()
        figures = [figure for target in _TARGETS for figure in self._against_rivals(*target)]
        own = {name: known["fanline"] for name, known in medians.items() if "fanline" in known}
        light = medians.get("light", {})
        for workload, rivals, least in _AGAINST_LIGHT:
            if workload in own and light.keys() >= set(rivals):
                best = max(rivals, key=light.__getitem__)
                name, ratio = f"{workload} against {best}'s light", own[workload] / light[best]
                figures.append(Figure(name, ratio, "times", at_least=least))
        figures += [
            Figure(f"{one} against {other}", own[one] / own[other], "times", most, least)
            for one, other, most, least in _OWN_RATIOS
            if one in own and other in own
        ]
        figures += [
            Figure(name, own[name], UNITS[name], _AT_MOST.get(name), _AT_LEAST.get(name))
            for name in (*_AT_LEAST, *_AT_MOST)
            if name in own
        ]
        return figures

    def _against_rivals(self, workload: str, rivals: Sequence[str], least: float) -> list[Figure]:
        own = self.rounds.get(workload, {}).get("fanline")
        theirs = self.rounds.get(_RIVALS_ROW.get(workload, workload), {})
        if not own or not theirs.keys() >= set(rivals):
            return []
        best_of, power = (min, -1) if UNITS[workload] == "ms" else (max, 1)
        best = best_of(rivals, key=lambda name: median(theirs[name]))
        ratios = {f"{workload} against {best}": (median(own) / median(theirs[best])) ** power}
        if workload in _IN_EVERY_ROUND and len(own) > 1:
            rounds = zip(own, *(theirs[name] for name in rivals), strict=False)
            worst = min((ours / best_of(others)) ** power for ours, *others in rounds)
            ratios[f"{workload} in its worst round"] = worst
        return [Figure(name, each, "times as fast", None, least) for name, each in ratios.items()]

    def print_bytes(self) -> None:
        rows = [
            (name, *(f"{median(run.bytes_each.get(k, 0) for run in runs):,.0f}" for k in KINDS))
            for name in CONTENDERS
            if (runs := self.runs.get(("end_to_end", name)))
        ]
        if rows:
            print_table(("bytes for an event of end_to_end", *KINDS), rows)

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
