import argparse
import sys
import time

from fanline.cli.running import run as run_loop
from tests.chaos.run import Plan, run

# Each planted bug, the count that must show it, and the faults that bring it out.
PLANTED = {
    "write-after-commit": ("lost", "kill -9 ledger"),
    "no-dedupe": ("doubled", "kill -9 relay"),
    "no-retry": ("wrongly_dead", "flush redis"),
    "no-order-check": ("out_of_order", "kill -9 orders"),
}


def main():
    parser = argparse.ArgumentParser(
        prog="make chaos", description=sys.modules["tests.chaos"].__doc__
    )
    parser.add_argument("--seed", type=int, nargs="+", default=[1], help="one run for each")
    parser.add_argument("--events", type=int, default=100_000)
    parser.add_argument("--faults", type=int, default=50, help="0 is each one once")
    parser.add_argument("--only", default="", help="only the faults whose name contains this")
    parser.add_argument("--cluster", action="store_true", help="three RabbitMQ nodes")
    parser.add_argument("--quick", action="store_true", help="20,000 events, each fault once")
    parser.add_argument("--plant", choices=PLANTED, nargs="+", help="pass only if these are caught")
    options = parser.parse_args()
    if options.quick:
        options.events, options.faults = 20_000, 0

    if options.plant:
        plans = [Plan(1, 8000, 4, bug=b, only=PLANTED[b][1], patience=15) for b in options.plant]
    else:
        sizes = (options.events, options.faults, options.cluster)
        plans = [Plan(seed, *sizes, only=options.only) for seed in options.seed]
    sys.exit(not all([as_expected(plan) for plan in plans]))  # noqa: C419


def as_expected(plan):
    began = time.monotonic()

    def say(text):
        print(f"[{time.monotonic() - began:4.0f} s] {text}", flush=True)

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
