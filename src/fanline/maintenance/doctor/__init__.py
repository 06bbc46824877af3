"""Checks an installation, and names the remedy for all that is wrong with it."""

import asyncio
from collections.abc import Collection
from contextlib import AsyncExitStack, suppress

import psycopg

from fanline import Consumer, apps
from fanline.amqp.connection import connected
from fanline.app import app_entries, load_consumers
from fanline.errors import FanlineError
from fanline.maintenance.doctor import postgres, processes, redis
from fanline.maintenance.doctor.finding import Finding, Findings, failed, ok, warning
from fanline.maintenance.doctor.rabbitmq import check_permissions, check_rabbitmq
from fanline.maintenance.doctor.rehearsal import rehearse
from fanline.migrations.runner import require_current
from fanline.postgres import database
from fanline.settings import Settings
from fanline.topology import identity
from fanline.topology.layout import Layout
from fanline.topology.plan import plan

CHECK_SECONDS = 30
# Of an undeclared topology, the first few lines say it all.
_MAX_DIFFERENCES = 5


async def examine(settings: Settings) -> Findings:
    """Runs the checks in order. One that raises stops only those that need it."""
    async with AsyncExitStack() as stack:
        own, passed = _Installation(settings, stack), set[str]()
        checks = [
            ("app", set(), own.check_app),
            ("postgres", set(), own.check_postgres),
            ("schema", {"postgres"}, own.check_schema),
            ("rabbitmq", set(), own.check_broker),
            ("identity", {"schema", "rabbitmq"}, own.check_identity),
            ("worker", {"app", "identity"}, lambda: rehearse(settings, own.db, own.app)),
            ("rabbitmq.permissions", {"identity"}, lambda: check_permissions(settings, own.app)),
            ("rabbitmq.alarms", {"rabbitmq"}, lambda: check_rabbitmq(settings, own.broker)),
            ("redis", set(), lambda: redis.check_redis(settings, own.app)),
            ("topology", {"identity"}, own.check_topology),
            ("relay", {"schema"}, lambda: processes.check_relay(own.db)),
            ("workers", {"schema"}, lambda: processes.check_workers(own.db)),
            ("archiver", {"identity"}, lambda: processes.check_archiver(own.broker, own.layout)),
        ]
        for name, needs, check in checks if settings.database_url else checks[:1]:
            if not needs <= passed:
                yield Finding(name, "skipped", "It needs what failed above.")
                continue
            findings, problem = await _run(settings, check())
            if not problem:
                passed.add(name)
            for finding in [*findings, failed(name, problem)] if problem else findings:
                yield finding


async def _run(settings: Settings, check: Findings) -> tuple[list[Finding], str]:
    """What it found, and why it did not finish."""
    findings = []
    try:
        with database.explained(settings):
            async with asyncio.timeout(CHECK_SECONDS):
                async for finding in check:
                    findings.append(finding)
    except FanlineError as error:
        return findings, str(error)
    except TimeoutError:
        return findings, f"No answer in {CHECK_SECONDS} s. Look at the servers' load and locks."
    except psycopg.Error as error:
        cause, remedy = error.diag.message_primary, "Compare the schema with fanline's migrations."
        return findings, f"PostgreSQL refused: {cause or error}. {remedy}"
    return findings, ""


class _Installation:
    """The checks that load or connect to what later ones use."""

    def __init__(self, settings: Settings, stack: AsyncExitStack) -> None:
        self.settings, self.layout, self._stack = settings, Layout(settings.prefix), stack
        self.app: Collection[Consumer] = ()

    async def check_app(self) -> Findings:
        modules = [m for each in apps.available() for m in each.consumers.values()]
        entries = tuple(self.settings.app or modules)
        if self.settings.database_url:
            with suppress(FanlineError):  # The next check reports it.
                entries = await app_entries(self.settings)
        app = load_consumers(entries)
        for consumer in app.values():
            consumer.retry_tiers_ms(self.settings.default_retry)
        self.app = app.values()
        yield ok("app", ", ".join(app) or "FANLINE_APP is not set, so no code is checked.")

    async def check_postgres(self) -> Findings:
        self.db = db = await self._stack.enter_async_context(await database.connect(self.settings))
        yield ok("postgres", f"{db.info.host}:{db.info.port}/{db.info.dbname}")
        findings = await postgres.check_postgres(db)
        for finding in findings + await postgres.check_hosts(self.settings):
            yield finding

    async def check_schema(self) -> Findings:
        await require_current(self.db, self.settings.app)
        yield ok("schema", "Every migration is applied.")

    async def check_broker(self) -> Findings:
        self.broker = await self._stack.enter_async_context(connected(self.settings))
        yield ok("rabbitmq", self.broker.address)

    async def check_identity(self) -> Findings:
        claimed = await identity.check(self.db, self.broker, self.layout)
        owner = "This database" if claimed else "No database yet"
        yield ok("identity", f"{owner} owns the virtual host and namespace.")

    async def check_topology(self) -> Findings:
        found = await plan(self.settings, self.db, self.broker, self.app)
        # What a plain `declare` cannot mend comes first.
        faults = sorted(found.faults, key=lambda fault: fault.action == "create")
        for fault in faults[:_MAX_DIFFERENCES]:
            yield failed("topology", fault)
        if rest := faults[_MAX_DIFFERENCES:]:
            yield failed("topology", f"And {len(rest)} more. `fanline topology check` lists them.")
        if not faults:
            yield ok("topology", "No difference was found.")
        if found.unchecked:
            yield warning("topology", found.unchecked)
