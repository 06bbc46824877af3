"""Runs the checks in order. One that fails stops only those that depend on it."""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import AsyncExitStack

import psycopg

from fanline import Consumer
from fanline.amqp.connection import Broker, connected
from fanline.app import load_consumers
from fanline.errors import FanlineError
from fanline.maintenance.doctor.finding import Finding
from fanline.maintenance.doctor.postgres import check_postgres
from fanline.maintenance.doctor.processes import check_archiver, check_relay, check_workers
from fanline.maintenance.doctor.rabbitmq import check_rabbitmq
from fanline.maintenance.doctor.redis import check_redis
from fanline.migrations.runner import require_current
from fanline.postgres import database
from fanline.settings import Settings
from fanline.topology import identity
from fanline.topology.layout import Layout
from fanline.topology.plan import plan

_CHECK_SECONDS = 30
# Of an undeclared topology, the first few lines say it all.
_MAX_DIFFERENCES = 5


async def examine(settings: Settings) -> AsyncIterator[Finding]:
    app: Collection[Consumer] = ()
    try:
        app = load_consumers(settings.app).values()
        for consumer in app:
            consumer.retry_tiers_ms(settings.default_retry)
        yield Finding("app", "ok", ", ".join(consumer.name for consumer in app))
    except FanlineError as error:
        app = ()
        yield Finding.of("app", "failed", error)
    if not settings.database_url:
        return

    async with AsyncExitStack() as stack:
        db, broker, migrated = None, None, False
        try:
            db = await stack.enter_async_context(await database.connect(settings))
            yield Finding.of("postgres", "ok", f"{db.info.host}:{db.info.port}/{db.info.dbname}")
        except FanlineError as error:
            yield Finding.of("postgres", "failed", error)
        if db:
            for finding in await _contained(settings, "postgres", check_postgres(db)):
                yield finding
            [schema] = await _contained(settings, "schema", _check_schema(db))
            migrated = schema.status == "ok"
            yield schema
        else:
            yield Finding("schema", "skipped", "It needs PostgreSQL.")

        try:
            broker = await stack.enter_async_context(connected(settings))
            yield Finding.of("rabbitmq", "ok", broker.address)
        except FanlineError as error:
            yield Finding.of("rabbitmq", "failed", error)

        ready = db if migrated else None
        own, layout = broker, Layout(settings.prefix)
        if ready and broker:
            [owner] = await _contained(settings, "identity", _check_identity(ready, broker, layout))
            own = broker if owner.status == "ok" else None
            yield owner
        else:
            yield Finding("identity", "skipped", "It needs what failed above.")
        remaining = [
            ("rabbitmq.alarms", broker and check_rabbitmq(settings, broker)),
            ("redis", check_redis(settings, app)),
            ("topology", ready and own and _check_topology(settings, ready, own, app)),
            ("relay", ready and check_relay(ready)),
            ("workers", ready and check_workers(ready)),
            ("archiver", own and check_archiver(own, layout)),
        ]
        for name, check in remaining:
            skipped = [Finding(name, "skipped", "It needs what failed above.")]
            for finding in await _contained(settings, name, check) if check else skipped:
                yield finding


async def _contained(settings: Settings, name: str, check: AsyncIterator[Finding]) -> list[Finding]:
    findings = []
    try:
        with database.explained(settings):
            async with asyncio.timeout(_CHECK_SECONDS):
                async for finding in check:
                    findings.append(finding)
    except FanlineError as error:
        findings.append(Finding.of(name, "failed", error))
    except TimeoutError:
        detail = f"No answer in {_CHECK_SECONDS} s. Look at the servers' load and locks."
        findings.append(Finding(name, "failed", detail))
    except psycopg.Error as error:
        cause = error.diag.message_primary or error
        detail = f"PostgreSQL refused: {cause}. Compare the schema with fanline's migrations."
        findings.append(Finding.of(name, "failed", detail))
    return findings


async def _check_schema(db: database.Connection) -> AsyncIterator[Finding]:
    await require_current(db)
    yield Finding("schema", "ok", "Every migration is applied.")


async def _check_identity(
    db: database.Connection, broker: Broker, layout: Layout
) -> AsyncIterator[Finding]:
    owner = "This database" if await identity.check(db, broker, layout) else "No database yet"
    yield Finding("identity", "ok", f"{owner} owns the virtual host and namespace.")


async def _check_topology(
    settings: Settings, db: database.Connection, broker: Broker, app: Collection[Consumer]
) -> AsyncIterator[Finding]:
    found = await plan(settings, db, broker, app)
    # What a plain `declare` cannot mend comes first.
    faults = sorted(found.faults, key=lambda fault: fault.action == "create")
    for fault in faults[:_MAX_DIFFERENCES]:
        yield Finding.of("topology", "failed", fault)
    if rest := faults[_MAX_DIFFERENCES:]:
        detail = f"And {len(rest)} more. `fanline topology check` lists them."
        yield Finding("topology", "failed", detail)
    if not faults:
        yield Finding("topology", "ok", "No difference was found.")
    if found.unchecked:
        yield Finding.of("topology", "warning", found.unchecked)
