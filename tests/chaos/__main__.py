import argparse
import sys
import time

from fanline.cli.running import run as run_loop
from tests.chaos.partitions import report
from tests.chaos.partitions.run import Plan as PartitionsPlan
from tests.chaos.run import Plan, run

BEGAN = time.monotonic()
# Each planted bug, the count that must show it, and the faults that bring it out.
PLANTED = {
    "write-after-commit": ("lost", "kill -9 ledger"),
    "no-dedupe": ("doubled", "kill -9 relay"),
    "no-retry": ("wrongly_dead", "flush redis"),
    "no-order-check": ("out_of_order", "kill -9 orders"),
}
_PLANT_HELP = (
    f"pass only if these bugs are caught; by default all: {', '.join(PLANTED)}, "
    f"or with --partitions {', '.join(report.PLANTED)}"
)


def main():
    parser = argparse.ArgumentParser(
        usage='make chaos ARGS="[options]"',
        prog="make chaos",
        description=sys.modules["tests.chaos"].__doc__,
    )
    add = parser.add_argument
    add("--partitions", action="store_true", help="replicated servers, in a network that fails")
    add("--proxies", action="store_true", help="with --partitions: use no network namespaces")
    add("--seed", type=int, nargs="+", default=[1], help="one run for each; 1 by default")
    add("--events", type=int, default=100_000, help="how many to write, without --partitions")
    add("--faults", type=int, help="in each run: 50, or 100 with --partitions")
    add("--only", nargs="+", default=(), help="only the faults whose name contains one of these")
    add("--long", action="store_true", help="with --partitions: each fault lasts over a minute")
    add("--quick", action="store_true", help="20,000 events, or 20 faults with --partitions")
    add("--plant", nargs="*", metavar="BUG", help=_PLANT_HELP)
    options = parser.parse_args()
    bugs = report.PLANTED if options.partitions else PLANTED
    if unknown := set(options.plant or ()) - bugs.keys():
        parser.error(f"There is no bug {unknown.pop()}. Choose from {', '.join(bugs)}.")
    if options.plant == []:
        options.plant = list(bugs)
    sys.exit(not (with_partitions if options.partitions else on_one_host)(options))


def say(text):
    print(f"[{time.monotonic() - BEGAN:4.0f} s] {text}", flush=True)


def with_partitions(options):
    network = report.network(by_proxies=options.proxies)
    if options.plant:
        return report.catches(network, options.plant, say)
    faults, long_share = (20, 0) if options.quick else (100, 0.1)
    sizes = (options.faults or faults, options.long or long_share, tuple(options.only))
    return report.passes(network, [PartitionsPlan(seed, *sizes) for seed in options.seed], say)


def on_one_host(options):
    if options.plant:
        plans = [Plan(1, 8000, 4, (PLANTED[b][1],), bug=b, patience=15) for b in options.plant]
    else:
        sizes = (20_000, 0) if options.quick else (options.events, options.faults or 50)
        plans = [Plan(seed, *sizes, tuple(options.only)) for seed in options.seed]
    return all([as_expected(plan) for plan in plans])  # noqa: C419


def as_expected(plan):
    verdict, gave_up, wrong_concerns = run_loop(run(plan, say))
    for wrong in wrong_concerns:
        say(wrong)
    for ending in gave_up:
        say(f"A process ended by itself. {ending}")
    say(
        f"{f'Planted {plan.bug}' if plan.bug else f'Seed {plan.seed}'}: "
        f"{verdict.lost} lost, {verdict.doubled} doubled, {verdict.wrongly_dead} wrongly dead, "
        f"{verdict.uncommitted} uncommitted, {verdict.out_of_order} out of order; "
        f"{verdict.external_repeats} external effects repeated."
    )
    if plan.bug:
        return getattr(verdict, PLANTED[plan.bug][0]) > 0
    return verdict.passed and not gave_up and not wrong_concerns


main()
