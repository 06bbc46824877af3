"""The servers that all contenders share, and a fresh database and virtual host for each run."""

import asyncio
import hashlib
import sys
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import redis

from benchmarks.compare.contender import Contender, Job
from benchmarks.compare.run import Run
from benchmarks.compare.webhook import listening
from fanline.cli.output import note
from fanline.embedded import Embedded
from fanline.migrations.runner import migrate, script
from fanline.postgres import database
from fanline.processes.environment import on_embedded
from fanline.producers.demo.graph import power_law_pairs
from fanline.producers.imports import import_file
from fanline.settings import Settings

_SOURCE = "bench_source"
_COUNTERS = """
    CREATE TABLE counters (key integer PRIMARY KEY, events bigint NOT NULL, total bigint NOT NULL)
    WITH (fillfactor = 10);
    INSERT INTO counters SELECT generate_series(0, 99), 0, 0
"""
_TEMPLATE_SOURCE = """
    SELECT shobj_description(oid, 'pg_database') FROM pg_database WHERE datname = 'with_graph'
"""
_PEOPLE = """
    CREATE TABLE people AS
    SELECT row_number() OVER (ORDER BY id) - 1 AS place, id
    FROM (SELECT follower_id FROM fanline.follows UNION SELECT followee_id FROM fanline.follows)
         everybody (id);
    ALTER TABLE people ADD PRIMARY KEY (place)
"""


@dataclass
class Arena:
    servers: Embedded
    admin: database.Connection

    def settings(self, name: str) -> Settings:
        settings = on_embedded(Settings.model_construct(), self.servers)
        urls = {
            key: urlsplit(getattr(settings, key))._replace(path=f"/{name}").geturl()
            for key in ("database_url", "amqp_url")
        }
        return settings.model_copy(update=urls)

    @asynccontextmanager
    async def run(self, contender: Contender, job: Job, name: str = "bench") -> AsyncIterator[Run]:
        """Runs with different names can stand side by side. Each empties Redis as it begins."""
        template = "with_graph" if job == "pipeline" else "without_graph"
        await self._clear(name)  # A benchmark that was killed leaves its last run behind.
        await asyncio.gather(
            self.admin.execute(f"CREATE DATABASE {name} TEMPLATE {template} STRATEGY FILE_COPY"),
            self._virtual_host("PUT", name),
        )
        source = settings = self.settings(name)
        if job == "between":
            await self.admin.execute(f"CREATE DATABASE {_SOURCE} TEMPLATE {template}")
            source = source.model_copy(update={"database_url": self.settings(_SOURCE).database_url})
        async with database.connection(settings) as db, listening() as webhook:
            run = Run(contender, job, self.servers, settings, source, db, webhook)
            try:
                if contender.name != "fanline":  # Its writers must not pay for fanline's trigger.
                    await run.set_wake_up(False)
                yield run
            finally:
                run.kill()
        await self._clear(name)

    async def _clear(self, name: str) -> None:
        for each in (name, _SOURCE):
            await self.admin.execute(f"DROP DATABASE IF EXISTS {each} WITH (FORCE)")
        await self._virtual_host("DELETE", name)
        with redis.Redis.from_url(self.servers.urls.redis) as client:
            client.flushall()

    async def _virtual_host(self, method: str, name: str) -> None:
        """Whoever creates one gets every permission on it."""
        url = f"{self.servers.urls.management.rstrip('/')}/api/vhosts/{name}"
        async with httpx.AsyncClient(trust_env=False, timeout=60) as client:
            response = await client.request(method, url)
        if response.is_error and response.status_code != 404:
            sys.exit(f"RabbitMQ answered {response.status_code} to {method} of a virtual host.")

    async def _build_templates(self, graph: Path | None) -> None:
        for name in ("with_graph", "without_graph"):
            await self.admin.execute(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")
        await self.admin.execute("CREATE DATABASE without_graph")
        async with database.connection(self.settings("without_graph")) as db:
            await migrate(db)
            await db.execute(_COUNTERS)
        await self.admin.execute("CREATE DATABASE with_graph TEMPLATE without_graph")
        if graph is None:
            graph = self.servers.home / "synthetic-graph.txt"
            pairs = power_law_pairs(users=80_000)
            graph.write_text("".join(f"{one} {other}\n" for one, other in pairs))
        note(f"Importing {graph.name}")
        async with database.connection(self.settings("with_graph")) as db:
            await import_file(db, "follows", graph)
            await db.execute(_PEOPLE)
            await db.execute("VACUUM (FREEZE, ANALYZE)")

    async def keep_templates(self, graph: Path | None) -> None:
        """Builds them, unless they were built from the same schema and graph."""
        source = hashlib.sha256(f"{script()} {graph}".encode()).hexdigest()
        if await (await self.admin.execute(_TEMPLATE_SOURCE)).fetchone() != (source,):
            await self._build_templates(graph)
            await self.admin.execute(f"COMMENT ON DATABASE with_graph IS '{source}'")


@asynccontextmanager
async def open_arena(home: Path | None, graph: Path | None) -> AsyncIterator[Arena]:
    """With a `home`, its servers and the imported graph stay for the next call."""
    with ExitStack() as stack:
        if home is None:
            servers = stack.enter_context(Embedded.throwaway(note))
        else:
            (servers := Embedded(home)).start(report=note)
        settings = on_embedded(Settings.model_construct(), servers)
        await _track_commit_times(servers, settings)
        async with database.connection(settings) as admin:
            arena = Arena(servers, admin)
            await arena.keep_templates(graph)
            yield arena


async def _track_commit_times(servers: Embedded, settings: Settings) -> None:
    """PostgreSQL then knows when each row was committed, so no measurement needs a fast poll."""
    async with database.connection(settings) as db:
        if await (await db.execute("SHOW track_commit_timestamp")).fetchone() == ("on",):
            return
        await db.execute("ALTER SYSTEM SET track_commit_timestamp = on")
    await asyncio.to_thread(servers.stop, "postgres")
    await asyncio.to_thread(servers.start, "postgres")
