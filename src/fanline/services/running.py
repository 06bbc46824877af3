"""Runs the relay with what goes on beside it: the sender, and an intake for each source."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from fanline.amqp.connection import connected
from fanline.amqp.pika_internals import verbatim_properties
from fanline.amqp.publisher import Publisher
from fanline.lifecycle import in_background, keep_running
from fanline.outbox_relay.relay import Relay
from fanline.postgres import database
from fanline.services.link import Link
from fanline.services.turn import Turn
from fanline.settings import Settings
from fanline.store import sources
from fanline.topology import identity
from fanline.topology.layout import Layout
from fanline.topology.neighbours import require_name

_POLL_SECONDS = 2
_CONNECTIONS = 4


async def run_relay(settings: Settings, stop: asyncio.Event) -> None:
    relay = Relay(settings, stop)
    async with (
        database.pool(settings, size=_CONNECTIONS, writable=True) as pool,
        Publisher(settings) as publisher,
    ):
        services = _Services(settings, relay, pool, publisher)
        async with in_background(keep_running(services.run, stop)):
            await relay.run()


class _Services:
    def __init__(
        self, settings: Settings, relay: Relay, pool: database.Pool, publisher: Publisher
    ) -> None:
        self._settings, self._relay, self._pool, self._publisher = settings, relay, pool, publisher

    async def run(self) -> None:
        """It begins anew whenever the subscriptions change, or another relay has its turn."""
        while True:
            wanted = await self._wanted()
            require_name(self._settings, [each.source for each in wanted])
            if wanted or self._settings.service:
                await self._serve(wanted)
            else:
                await asyncio.sleep(_POLL_SECONDS)

    async def _serve(self, wanted: list[sources.Wanted]) -> None:
        # Here, so that an installation on its own does not load them.
        from fanline.services.exchanges import ExchangeIntake
        from fanline.services.receiving import Receiver
        from fanline.services.sending import Sender

        settings, layout = self._settings, Layout(self._settings.prefix)
        async with connected(settings) as broker:
            link = Link(settings, layout, self._pool, broker, self._publisher, self._relay.hint)
            async with link.connection() as db:
                await identity.claim(db, broker, layout)
            turn = Turn(link)
            work: list[Coroutine[Any, Any, None]] = [
                (ExchangeIntake if each.source.is_exchange else Receiver)(link, each).run(turn)
                for each in wanted
            ]
            if settings.service:
                work.append(Sender(link, self._relay.has_published).run(turn))
            try:
                with verbatim_properties():
                    async with in_background(*work):
                        while await turn.claim() and await self._wanted() == wanted:
                            await asyncio.sleep(_POLL_SECONDS)
            finally:
                await turn.leave()

    async def _wanted(self) -> list[sources.Wanted]:
        async with database.deadline(self._settings, 30), self._pool.connection() as db:
            return await sources.wanted(db)
