"""Runs fanline, its rivals and the bare servers side by side, and checks every result."""

import argparse
import json
import sys
from pathlib import Path

import uvloop

from benchmarks.compare import chart, cost, rounds, silence
from benchmarks.compare.arena import open_arena
from benchmarks.compare.contenders import CONTENDERS
from benchmarks.compare.measured import Measured
from benchmarks.compare.results import Results
from benchmarks.compare.run import ROOT, Disqualified
from benchmarks.compare.workloads import HEADLINE, WORKLOADS
from benchmarks.figures import Figure, positive, print_figures
from fanline.cli.output import note
from fanline.errors import FanlineError

SLASHDOT = ROOT.parent / "shared/data/soc-Slashdot0902.txt.gz"
README_CHART = ROOT / "docs/images/benchmark.svg"
EVERY_WORKLOAD = (*WORKLOADS, silence.NAME)


async def compare(options: argparse.Namespace, whole: bool) -> tuple[Results, list[Figure]]:
    async def measure(turn: rounds.Turn) -> Measured:
        workload, contender = WORKLOADS[turn.workload], CONTENDERS[turn.contender]
        size = options.size or workload.size_for(contender, quick=options.quick)
        async with arena.run(contender, workload.job) as run:
            return await workload.measure(run, size)

    in_turns = [name for name in options.workloads if name in WORKLOADS]
    schedule = list(rounds.turns(in_turns, options.contenders, options.rounds))
    async with open_arena(options.home, options.graph) as arena:
        results = await rounds.play(schedule, measure, 60 * options.repeat_minutes)
        if silence.NAME in options.workloads:
            await silence.measure(arena, results, options.contenders, options.rounds)
        figures = results.against_targets()
        if options.cost or (whole and not options.quick):
            figures += await cost.figures(arena, results, quick=options.quick)
    return results, figures


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    add = parser.add_argument
    add("--quick", action="store_true", help=f"one round of {', '.join(HEADLINE)}")
    add("--json", action="store_true", help="end with {workload: {contender: median}}")
    add("--rounds", type=positive, help="of every workload and contender; by default up to 3")
    add("--size", type=positive, help="events in each run, for every contender")
    add("--repeat-minutes", type=positive, help="for disturbed runs; 3 in the full benchmark")
    add("--workloads", nargs="+", choices=EVERY_WORKLOAD)
    add("--contenders", nargs="+", choices=CONTENDERS)
    add("--cost", action="store_true", help="report the cost after a part of the benchmark too")
    add("--graph", type=Path, help="a file of follows; by default Slashdot, or a synthetic graph")
    add("--home", type=Path, help="keep the servers running here, with their logs, for next time")
    options = parser.parse_args()
    whole = not (options.workloads or options.contenders or options.size)
    for_readme = whole and not (options.quick or options.rounds or options.graph)
    options.workloads = options.workloads or (HEADLINE if options.quick else EVERY_WORKLOAD)
    options.contenders = options.contenders or list(CONTENDERS)
    options.rounds = options.rounds or (1 if options.quick else None)
    options.repeat_minutes = options.repeat_minutes or (3 if whole and not options.quick else 0)
    options.graph = options.graph or (SLASHDOT if SLASHDOT.exists() else None)
    try:
        results, figures = uvloop.run(compare(options, whole))
    except (FanlineError, Disqualified) as error:
        sys.exit(str(error))
    results.print_table()
    results.print_bytes()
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
