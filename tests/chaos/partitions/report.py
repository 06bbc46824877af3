"""Runs the plans that the options ask for, and prints what came of them."""

import traceback
from collections import Counter, defaultdict
from statistics import median

from fanline.cli.running import run as run_loop
from tests.chaos.partitions import namespaces, postgres, rabbitmq, redis
from tests.chaos.partitions.checker import KINDS
from tests.chaos.partitions.faults import FAULTS
from tests.chaos.partitions.proxies import Proxies
from tests.chaos.partitions.run import Outcome, Plan, run

# Each planted bug, the violation that must show it, the fault that brings it out, and how often.
PLANTED = {
    "ack-before-commit": ("lost", "a host's processes killed", 3),
    "delete-before-confirm": ("lost", "a host's processes killed", 3),
    "watermark-ahead": ("lost", "all nodes lose", 1),
    "no-resend-to-services": ("lost", "all nodes lose", 1),
    "no-dedupe": ("doubled", "answers are lost", 2),
    "emit-outside-transaction": ("invented", "a long snapshot", 3),
    "no-retry": ("wrongly dead", "a host cut from Redis", 1),
    "no-order-check": ("out of order", "a process frozen", 3),
    "no-rate": ("over a limit", "a long snapshot", 4),
    "no-max-running": ("over a limit", "a long snapshot", 4),
    "cancel-does-nothing": ("fired though cancelled", "a long snapshot", 2),
    "job-goes-on": ("ticked twice", "a long snapshot", 1),
    "always-calm": ("falsely calm", "a host cut from PostgreSQL", 2),
    "no-reconnect": ("stalled", "a failover after a crash", 1),
}
_EXAMPLES = 5


def network(*, by_proxies):
    if not namespaces.is_inside():
        for server in (postgres, rabbitmq, redis):  # In the namespaces nothing can be downloaded.
            server.installed(print)
        if not by_proxies:
            namespaces.enter_if_allowed()
        print("Without network namespaces: proxies cut the links, and no disk fills up.")
    return namespaces.Namespaces if namespaces.is_inside() else Proxies


def passes(new_network, plans, say):
    violations, counts, recoveries = Counter(), Counter(), defaultdict(list)
    for plan in plans:
        outcome = _run(new_network, plan, say)
        violations += Counter({kind: len(found) for kind, found in outcome.violations.items()})
        counts += outcome.counts
        for name, seconds in outcome.recoveries:
            recoveries[name].append(seconds)
    print("| Fault | Count | Seconds to recover: median | Longest |\n|---|--:|--:|--:|")
    for name in filter(recoveries.get, FAULTS):
        times = recoveries[name]
        print(f"| {name} | {len(times)} | {median(times):.1f} | {max(times):.1f} |")
    times = [seconds for own in recoveries.values() for seconds in own]
    print(
        f"{'FAILED' if violations else 'Passed'}: {len(times):,} faults, "
        f"{counts['events']:,} events; "
        f"commits {counts['confirmed']:,} confirmed, {counts['refused']:,} refused, "
        f"{counts['unknown']:,} unknown; {', '.join(f'{violations[k]:,} {k}' for k in KINDS)}; "
        f"{counts['repeated calls']:,} calls repeated; "
        f"the longest recovery took {max(times, default=0):.1f} s."
    )
    return not violations


def catches(new_network, bugs, say):
    missed = []
    for bug in bugs:
        kind, fault, times = PLANTED[bug]
        plan = Plan(1, times, 0, (fault,), bug, patience=45 if kind == "lost" else 0)
        found = _run(new_network, plan, say).violations.get(kind, ())
        say(f"Planted {bug}: {len(found):,} {kind}.")
        missed += [] if found else [bug]
    print(f"Caught {len(bugs) - len(missed)} of {len(bugs)} planted bugs. {' '.join(missed)}")
    return not missed


def _run(new_network, plan, say):
    try:
        outcome = run_loop(run(new_network, plan, say))
    except Exception:  # The other seeds still run, and the totals still come last.
        outcome = Outcome({"gave up": [f"The run itself: {traceback.format_exc()}"]})
    for kind, found in outcome.violations.items():
        say(f"{len(found):,} {kind}, such as:")
        for example in found[:_EXAMPLES]:
            say(f"      {example}")
    return outcome
