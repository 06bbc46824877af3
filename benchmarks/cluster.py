"""Measures how the rate from commit to effect grows with relays and workers on three broker nodes.

python -m benchmarks.cluster [--events 300000] [--shapes 1x1 2x4] [--nodes 3]
"""

import argparse
import asyncio
import re
import tempfile
from collections import Counter
from pathlib import Path
from statistics import median

from benchmarks import tally_app
from benchmarks.compare.run import family_cpu_seconds
from benchmarks.figures import Figure, conclude, positive
from benchmarks.ledger import Ledger
from benchmarks.stage import Stage, new_stage
from fanline.cli.output import note, print_table
from tests.support.cluster import Cluster, running_cluster

Shape = tuple[int, int]
"""Relays, and workers."""

_SHAPES = [(1, 1), (1, 2), (1, 4), (2, 2), (2, 4)]
_WARM_UP = 5000
_PARTS = ("relays", "workers", "PostgreSQL", "RabbitMQ", "Redis")
_WORKERS = "SELECT count(*) FROM fanline.workers"
_RELAYS = "SELECT count(*) FROM fanline.processes WHERE role = 'relay' AND NOT stopped"


async def run_once(
    stage: Stage, cluster: Cluster, ledger: Ledger, shape: Shape, events: int
) -> tuple[float, Counter[str]]:
    """Events a second, and each part's CPU seconds."""
    relays = [stage.start("relay") for _ in range(shape[0])]
    workers = [stage.start("consume", "tally") for _ in range(shape[1])]
    await stage.until("Relays", _RELAYS, len(relays))
    await stage.until("Workers", _WORKERS, len(workers))
    await ledger.emit(stage.db, _WARM_UP)
    await ledger.until_applied(stage.db)
    await stage.settle()
    servers = stage.servers.status()
    groups = (relays, workers, [servers["postgres"]], cluster.nodes, [servers["redis"]])
    pids = {part: [each.pid for each in group] for part, group in zip(_PARTS, groups, strict=True)}

    def cpu_seconds() -> Counter[str]:
        return Counter({part: sum(map(family_cpu_seconds, pids[part])) for part in _PARTS})

    async with stage.db.transaction():
        await ledger.emit(stage.db, events)
        before = cpu_seconds()
    rate = await ledger.drain_rate(stage.db, events)
    cpu = cpu_seconds() - before
    await asyncio.gather(*(child.stop() for child in (*relays, *workers)))
    return rate, cpu


async def measure(cluster: Cluster, shapes: list[Shape], events: int, rounds: int) -> list[Figure]:
    runs: dict[Shape, list[tuple[float, Counter[str]]]] = {shape: [] for shape in shapes}
    broker = {"amqp_url": cluster.amqp_url, "management_url": cluster.management_url}
    async with new_stage(tally_app.__file__, broker=broker) as stage:
        await stage.db.execute(tally_app.SCHEMA)
        ledger = Ledger()
        for number in range(rounds):
            # The tables grow from run to run, so the order turns round.
            for shape in reversed(runs) if number % 2 else runs:
                rate, cpu = await run_once(stage, cluster, ledger, shape, events)
                note(f"{shape[0]} relays, {shape[1]} workers: {rate:,.0f} events/s")
                runs[shape].append((rate, cpu))
        await ledger.collect(stage.db)
    rates = {shape: median(rate for rate, _ in own) for shape, own in runs.items()}
    rows = [
        (
            f"{shape[0]}x{shape[1]}",
            f"{rates[shape]:,.0f}",
            f"{rates[shape] / rates[shapes[0]]:.2f}",
            *(f"{median(cpu[part] for _, cpu in own) * 1e6 / events:.1f}" for part in _PARTS),
        )
        for shape, own in runs.items()
    ]
    print_table(("relays x workers", "events/s", "times", *(f"{p}, µs" for p in _PARTS)), rows)
    return [Figure("every effect exactly once", ledger.balances, at_least=1)]


def shape_of(text: str) -> Shape:
    if not (found := re.fullmatch(r"([1-8])x([1-9]|1[0-6])", text)):
        raise argparse.ArgumentTypeError("give up to 8 relays and 16 workers, such as 2x4")
    return int(found[1]), int(found[2])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cluster", description=__doc__)
    add = parser.add_argument
    add("--events", type=positive, default=300_000, help="in each run")
    add("--rounds", type=positive, default=3)
    add("--shapes", type=shape_of, nargs="+", default=_SHAPES, help="relays x workers")
    add("--nodes", type=int, choices=(1, 3, 5), default=3, help="1 shows what replication costs")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(prefix="fanline-cluster-") as home,
        running_cluster(Path(home), options.nodes) as cluster,
    ):
        figures = asyncio.run(measure(cluster, options.shapes, options.events, options.rounds))
    conclude(figures)


if __name__ == "__main__":
    main()
