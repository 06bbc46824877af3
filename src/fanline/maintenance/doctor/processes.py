"""Whether a relay, workers and an archiver seem to be running. None of them has to be."""

from fanline.amqp.connection import Broker
from fanline.maintenance.doctor.finding import Finding, Findings, ok, warning
from fanline.maintenance.monitoring import list_consumers
from fanline.maintenance.monitoring.depths import read_outbox
from fanline.postgres.database import Connection
from fanline.store import processes
from fanline.topology.layout import Layout

_LATE_SECONDS = 30


async def check_relay(db: Connection) -> Findings:
    relays = (await processes.seen(db)).get("relay", processes.Presence()).running
    age = (await read_outbox(db)).age_seconds or 0
    late = f" The oldest event has waited {age:,.0f} s." if age > _LATE_SECONDS else ""
    if not relays:
        yield _absent("relay", "relay", late)
    elif late:
        yield warning("relay", f"{relays} running.{late} Read the relay's log.")
    else:
        yield ok("relay", f"{relays} running.")


async def check_workers(db: Connection) -> Findings:
    for consumer in await list_consumers(db):
        name, workers = consumer.name, len(consumer.workers)
        check = f"workers.{name}"
        if consumer.state == "paused":
            yield warning(check, f"It is paused. Run `fanline consumers resume {name}`.")
        elif not workers:
            yield _absent(check, f"consume {name}")
        elif consumer.breaker != "closed":
            yield warning(check, "Its breaker is open. `fanline status` shows why.")
        else:
            yield ok(check, f"{workers} running.")


async def check_archiver(broker: Broker, layout: Layout) -> Findings:
    waiting, archivers = await broker.inspect(layout.dead) or (0, 0)
    if archivers:
        yield ok("archiver", "Running.")
    else:
        backlog = f" Dead letters that wait in {layout.dead}: {waiting:,}." if waiting else ""
        yield _absent("archiver", "dlq archive", backlog)


def _absent(check: str, command: str, consequence: str = "") -> Finding:
    detail = f"None seems to be running.{consequence} Run `fanline {command}`, or `fanline up`."
    return warning(check, detail)
