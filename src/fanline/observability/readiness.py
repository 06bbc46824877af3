"""Whether the servers that a process works with are there."""

import asyncio

from fanline.amqp.connection import connected
from fanline.errors import FanlineError
from fanline.processes.environment import migrated_database
from fanline.settings import Settings

_DEADLINE_SECONDS = 4


async def why_not_ready(settings: Settings) -> str:
    """Empty if it is ready. Anybody may ask, so the answer names no address."""
    server = "PostgreSQL"
    try:
        async with asyncio.timeout(_DEADLINE_SECONDS):
            async with migrated_database(settings):
                server = "RabbitMQ"
            async with connected(settings):
                return ""
    except (FanlineError, TimeoutError):
        return f"{server} is not ready for this process. Run `fanline doctor`."
