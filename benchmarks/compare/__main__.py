"""Runs fanline, its rivals and the bare servers side by side, and checks every result."""

import argparse
import json
import sys
from pathlib import Path

import uvloop

from benchmarks.compare import chart, cost, rounds
from benchmarks.compare.arena import open_arena
from benchmarks.compare.contenders import CONTENDERS
from benchmarks.compare.measured import Measured
from benchmarks.compare.results import Results
from benchmarks.compare.run import ROOT, Disqualified
from benchmarks.compare.workloads import WORKLOADS
from benchmarks.figures import Figure, print_figures
from fanline.cli.output import note
from fanline.errors import FanlineError

SLASHDOT = ROOT.parent / "shared/data/soc-Slashdot0902.txt.gz"
README_CHART = ROOT / "docs/images/benchmark.svg"


async def compare(options: argparse.Namespace, whole: bool) -> tuple[Results, list[Figure]]:
    async def measure(turn: rounds.Turn) -> Measured:
        workload, contender = WORKLOADS[turn.workload], CONTENDERS[turn.contender]
        size = options.size or workload.size_for(contender, quick=options.quick)
        async with arena.run(contender, workload.job) as run:
            return await workload.measure(run, size)

    schedule = list(rounds.turns(options.workloads, options.contenders, options.rounds))
    async with open_arena(options.home, options.graph) as arena:
        results = await rounds.play(schedule, measure, 60 * options.repeat_minutes)
        figures = results.against_targets()
        if whole or options.cost:
            figures += await cost.figures(arena, results, quick=options.quick)
    return results, figures


def positive(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 10_000_000:
        raise argparse.ArgumentTypeError("give a whole number from 1 to 10000000")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    add = parser.add_argument
    add("--quick", action="store_true", help="one round of small loads")
    add("--json", action="store_true", help="end with {workload: {contender: median}}")
    add("--rounds", type=positive, help="by default 5 of pipeline and light, and 3 of the others")
    add("--size", type=positive, help="events in each run, for every contender")
    add("--repeat-minutes", type=positive, help="for disturbed runs; 20 in the full benchmark")
    add("--workloads", nargs="+", choices=WORKLOADS)
    add("--contenders", nargs="+", choices=CONTENDERS)
    add("--cost", action="store_true", help="report the cost after a part of the benchmark too")
    add("--graph", type=Path, help="a file of follows; by default Slashdot, or a synthetic graph")
    add("--home", type=Path, help="keep the servers running here, with their logs, for next time")
    options = parser.parse_args()
    whole = not (options.workloads or options.contenders or options.size)
    for_readme = whole and not (options.quick or options.rounds or options.graph)
    options.workloads = options.workloads or list(WORKLOADS)
    options.contenders = options.contenders or list(CONTENDERS)
    options.rounds = options.rounds or (1 if options.quick else None)
    options.repeat_minutes = options.repeat_minutes or (20 if whole and not options.quick else 0)
    options.graph = options.graph or (SLASHDOT if SLASHDOT.exists() else None)
    try:
        results, figures = uvloop.run(compare(options, whole))
    except (FanlineError, Disqualified) as error:
        sys.exit(str(error))
    results.print_table()
    print_figures(figures)
    if whole and not results.faults:
        file = README_CHART if for_readme else ROOT / "build/benchmark.svg"
        chart.draw(results, file)
        note(f"The chart is in {file.relative_to(ROOT)}.")
    if options.json:
        print(json.dumps(results.medians()))
    sys.exit("\n".join(results.faults) or None)


if __name__ == "__main__":
    main()
