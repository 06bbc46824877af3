"""A worker's connections to PostgreSQL."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from fanline.postgres import database
from fanline.settings import Settings

OWN_SECONDS = 30
"""The time limit of the worker's own statements."""


@dataclass(frozen=True)
class Pools:
    settings: Settings
    main: database.Pool
    """For the worker's own statements."""
    lent: database.Pool
    """For the handlers' transactions, and for the lifespans."""
    side: database.Pool
    """For the events of a failed batch, while they run side by side."""

    @asynccontextmanager
    async def connection(self, seconds: float = OWN_SECONDS) -> AsyncIterator[database.Connection]:
        """For the worker's own statements. Raises `ServerAway`."""
        async with database.deadline(self.settings, seconds), self.main.connection() as db:
            yield db
