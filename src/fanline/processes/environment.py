"""Finds the servers that a command works on: the user's own, or else the embedded ones."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

from fanline.embedded import Embedded
from fanline.errors import FanlineError
from fanline.migrations.runner import require_current
from fanline.postgres import database
from fanline.settings import Settings


def load_settings() -> Settings:
    """Settings with all the URLs filled in."""
    settings = Settings.load()
    if not settings.database_url:
        if not (embedded := Embedded(settings.home)).exists:
            raise FanlineError(
                "There are no servers yet. Run `fanline embedded start`, or set "
                "FANLINE_DATABASE_URL, FANLINE_AMQP_URL and FANLINE_REDIS_URL."
            )
        return on_embedded(settings, embedded)
    with suppress(FanlineError):  # A home that is missing or damaged is not in use here.
        ours = Embedded(settings.home).urls
        if urlsplit(settings.amqp_urls[0]).netloc == urlsplit(ours.amqp).netloc:
            # The URLs came from `fanline embedded env`.
            api = settings.management_url or ours.management
            return settings.model_copy(update={"management_url": api})
    return settings


def on_embedded(settings: Settings, embedded: Embedded) -> Settings:
    urls = {f"{name}_url": url for name, url in vars(embedded.urls).items()}
    return settings.model_copy(update=urls)


def as_environment(settings: Settings) -> dict[str, str]:
    """The variables that give a child process these servers and consumers."""
    return {
        "FANLINE_DATABASE_URL": settings.database_url,
        "FANLINE_AMQP_URL": settings.amqp_url,
        "FANLINE_REDIS_URL": settings.redis_url,
        "FANLINE_MANAGEMENT_URL": settings.management_url,
        "FANLINE_CA_FILE": str(settings.ca_file or ""),
        "FANLINE_NAMESPACE": settings.namespace,
        "FANLINE_APP": ",".join(settings.app),
        "FANLINE_RETRY_DELAYS": ",".join(settings.retry_delays),
    }


@asynccontextmanager
async def migrated_database(settings: Settings) -> AsyncIterator[database.Connection]:
    async with database.connection(settings) as db:
        await require_current(db, settings.app)
        yield db
