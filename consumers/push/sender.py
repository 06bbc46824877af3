"""Sends one planned notification: check it, wait for a slot, send it, and act on the reply."""

import random
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from typing import assert_never

from fanline import Permanent, RetryAfter, Unavailable
from fanline.consumers.push.deliveries import Deliveries
from fanline.consumers.push.destinations import Busy, Destinations, Pauses
from fanline.consumers.push.notification import Notification
from fanline.consumers.push.providers import PROVIDERS, Provider
from fanline.consumers.push.replies import Kind, NoReply, Verdict
from fanline.consumers.push.settings import PushSettings
from fanline.logs import log
from fanline.postgres.database import Pool
from fanline.producers.url_guard import ForbiddenUrl

MAX_BACKOFF_SECONDS = 600


class PushFailed(Exception):
    """An ordinary failure: it is retried, and in the end a dead letter."""


class Sender:
    def __init__(self, deliveries: Deliveries, providers: Mapping[str, Provider]) -> None:
        self._deliveries = deliveries
        self._providers = providers
        self._destinations = Destinations()
        self._pauses = Pauses()
        self._proven: set[tuple[str, str]] = set()
        """The push services that have taken a notification with this worker's configuration."""

    async def send(self, post_id: int, device_id: int) -> None:
        if (checked := await self._deliveries.check((post_id, device_id))) is None:
            return
        if (notification := checked.notification) is None:
            await self._deliveries.record((post_id, device_id, checked.objection))
            return
        if (provider := self._providers.get(notification.provider)) is None:
            raise Permanent(
                f"This worker has no key for {notification.provider}. Set "
                f"{PROVIDERS[notification.provider].variables}, restart it, and replay."
            )
        try:
            origin = provider.origin(notification)
            verdict = await self._try(provider, origin, notification)
        except ForbiddenUrl as forbidden:
            raise Permanent(f"Device {device_id}: {forbidden}") from None
        await self._settle(notification, origin, verdict)

    async def _try(self, provider: Provider, origin: str, notification: Notification) -> Verdict:
        try:
            async with self._destinations.slot(origin):
                if wait := self._pauses.seconds_left(origin, notification.address):
                    return Verdict(Kind.LATER, "it asked for a pause", wait)
                verdict = await provider.send(notification)
        except (Busy, NoReply) as why:
            return Verdict(Kind.LATER, str(why))
        if verdict.wait and verdict.kind in (Kind.LATER, Kind.FAILED):
            paused = origin if verdict.whole_destination else notification.address
            self._pauses.begin(paused, verdict.wait)
        return verdict

    async def _settle(self, notification: Notification, origin: str, verdict: Verdict) -> None:
        post_id, device_id = notification.post_id, notification.device_id
        problem = f"{notification.provider} at {origin}: {verdict.detail}"
        kind, service = verdict.kind, (notification.provider, origin)
        if kind is Kind.MISMATCH and service in self._proven:
            kind = Kind.GONE
        match kind:
            case Kind.DELIVERED:
                if notification.provider in ("fcm", "apns"):  # Any other's origins are unbounded.
                    self._proven.add(service)
                await self._deliveries.record((post_id, device_id, None))
            case Kind.GONE:
                since = min(verdict.gone_at or notification.checked_at, notification.checked_at)
                await self._deliveries.disable_device((device_id, problem, since))
                await self._deliveries.record((post_id, device_id, "device gone"))
            case Kind.LATER:
                # It grows with the time waited, so that a long outage costs few tries.
                backoff = min(notification.waited / 2, MAX_BACKOFF_SECONDS) * random.uniform(0.5, 1)
                wait = max(verdict.wait, min(backoff, notification.lifetime), 0)
                raise Unavailable(problem, destination=origin, retry_after=wait)
            case Kind.FAILED if verdict.wait:
                raise RetryAfter(verdict.wait) from PushFailed(problem)
            case Kind.FAILED:
                raise PushFailed(problem)
            case Kind.CREDENTIALS | Kind.MISMATCH:
                remedy = f"Check {PROVIDERS[notification.provider].variables}."
                log.error("A push service refused our credentials", reply=problem, remedy=remedy)
                raise PushFailed(f"{problem}. It refused our credentials. {remedy}")
            case Kind.REJECTED:
                raise Permanent(problem)
            case _:
                assert_never(kind)


@asynccontextmanager
async def open_sender(pool: Pool, settings: PushSettings) -> AsyncIterator[Sender]:
    """Raises `UsageError` for a bad setting."""
    # Here, because every command loads the consumer and only its worker needs an HTTP client.
    from fanline.consumers.push.transport import Transport

    deliveries = Deliveries(pool, settings.push_max_age)
    async with Transport(settings) as transport, aclosing(deliveries):
        providers = {
            name: entry.load()(settings, transport)
            for name, entry in PROVIDERS.items()
            if settings.has_all(*entry.settings)
        }
        yield Sender(deliveries, providers)
