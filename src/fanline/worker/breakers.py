"""A worker's breakers, one for each handler, and their sharing through PostgreSQL."""

from collections.abc import Callable

import msgspec
import structlog

from fanline import Consumer
from fanline.handler import Handler
from fanline.postgres.database import Connection
from fanline.worker.breaker import Breaker, BreakerState, Opening

log = structlog.get_logger()

_STORE = """
    INSERT INTO fanline.breakers (consumer, handler, state)
    SELECT %s, key, value FROM json_each(%s::json) ORDER BY key
    ON CONFLICT (consumer, handler) DO UPDATE SET state = excluded.state
    RETURNING set_config('synchronous_commit', 'off', true)
"""
# What `status` and the alerts show for the consumer.
_SUMMARISE = """
    UPDATE fanline.consumers
    SET breaker_opened_at = to_timestamp(%(since)s), breaker_open_until = to_timestamp(%(until)s),
        breaker_probes = coalesce(%(probes)s, 0), breaker_error = coalesce(%(error)s, breaker_error)
    WHERE name = %(name)s AND coalesce(breaker_reset_at < to_timestamp(%(since)s), true)
      AND (drill_until > now()) IS NOT TRUE
"""
_decode_stored = msgspec.json.Decoder(tuple[dict[str, BreakerState], float, float]).decode


class Breakers:
    def __init__(
        self, consumer: Consumer, clock: Callable[[], float], on_change: Callable[[], None]
    ) -> None:
        self._consumer = consumer.name
        self._keys = {handler: key for key, handler in sorted(consumer.handlers.items())[::-1]}
        self._breakers = {handler: Breaker(clock, on_change) for handler in self._keys}
        self._reported_open: set[Handler] = set()

    def __getitem__(self, handler: Handler) -> Breaker:
        return self._breakers[handler]

    @property
    def is_any_open(self) -> bool:
        return any(breaker.state.opening for breaker in self._breakers.values())

    @property
    def seconds_of_rest(self) -> float:
        """For how long no handler can take an event, so that the backlog is best left queued."""
        return min(each.seconds_to_probe * each.is_idle for each in self._breakers.values())

    async def share(self, db: Connection, document: str) -> None:
        """Takes what the heartbeat has read: the states, the last reset, and the summary's time."""
        stored, reset_at, shown_until = _decode_stored(document)
        news = {}
        for handler, breaker in self._breakers.items():
            known = stored.get(self._keys[handler], BreakerState())
            breaker.adopt(known.merged(BreakerState(closed_at=reset_at)))
            if breaker.state != known:
                news[self._keys[handler]] = breaker.state
            self._report(handler, breaker.state.opening)
        if news:
            await db.execute(_STORE, [self._consumer, msgspec.json.encode(news).decode()])
        oldest = min(filter(None, (b.state.opening for b in self._breakers.values())), default=None)
        if abs((oldest.until if oldest else 0) - shown_until) > 0.001:
            shown = {field: getattr(oldest, field, None) for field in Opening.__struct_fields__}
            await db.execute(_SUMMARISE, shown | {"name": self._consumer})

    def _report(self, handler: Handler, opening: Opening | None) -> None:
        if opening and handler not in self._reported_open:
            self._reported_open.add(handler)
            log.warning("The breaker is open", handler=handler.name, error=opening.error)
        elif not opening and handler in self._reported_open:
            self._reported_open.remove(handler)
            log.info("The breaker is closed", handler=handler.name)
