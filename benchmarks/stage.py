"""Throwaway servers with the schema and topology in place, and real processes on them."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from fanline.app import load_consumers
from fanline.cli.output import progress
from fanline.embedded import Embedded
from fanline.migrations.runner import migrate
from fanline.postgres import database
from fanline.processes.children import Child
from fanline.processes.environment import as_environment, on_embedded
from fanline.settings import Settings
from fanline.topology.declare import declare_app

_PATIENCE_SECONDS = 120


@dataclass
class Stage:
    servers: Embedded
    settings: Settings
    db: database.Connection
    children: list[Child] = field(default_factory=list)

    def start(self, *arguments: str, **environment: str) -> Child:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("FANLINE_")}
        child = Child(
            *arguments,
            environment=inherited | as_environment(self.settings) | environment,
            directory=self.servers.home,
            log_file=self.servers.home / f"{len(self.children)}.log",
        )
        self.children.append(child)
        return child.start()

    async def value(self, query: str, *parameters: object) -> Any:
        [(value,)] = await (await self.db.execute(query, parameters or None)).fetchall()
        return value

    async def until(self, label: str, query: str, goal: int, every: float = 0.5) -> None:
        """Waits for a count to reach its goal, and fails if it stands still."""
        count, changed = 0, time.monotonic()
        with progress(label) as report:
            while (latest := await self.value(query) or 0) < goal:
                if latest != count:
                    count, changed = latest, time.monotonic()
                elif time.monotonic() - changed > _PATIENCE_SECONDS:
                    last_words = "; ".join(f"{c.name}: {c.last_words}" for c in self.children)
                    raise TimeoutError(f"{label} stands at {count:,} of {goal:,}. {last_words}")
                report(count, goal)
                await asyncio.sleep(every)

    async def settle(self) -> None:
        """Leaves PostgreSQL nothing to do in the background of a measurement."""
        await self.db.execute("VACUUM ANALYZE")
        await self.db.execute("CHECKPOINT")


@asynccontextmanager
async def new_stage(*app: str, broker: Mapping[str, str] | None = None) -> AsyncIterator[Stage]:
    """`broker` has the settings of another one, which takes the embedded one's place."""
    with Embedded.throwaway() as servers:
        settings = on_embedded(Settings.model_construct(app=app), servers)
        if broker:
            servers.stop("rabbitmq")
            settings = settings.model_copy(update=broker)
        async with database.connection(settings) as db:
            await migrate(db)
            await declare_app(settings, load_consumers(app).values())
            stage = Stage(servers, settings, db)
            try:
                yield stage
            finally:
                await asyncio.gather(*(child.stop() for child in stage.children))
