"""Decides what becomes of a failed delivery. No I/O, no clock and no randomness of its own."""

import errno
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fanline.errors import Permanent, RetryAfter, ServerAway, Unavailable
from fanline.event import InvalidData, Malformed
from fanline.journey import Journey, Reason
from fanline.retry import Retry, RetryRules, rule_for

UNAVAILABLE_LIMIT_MS = 24 * 3600 * 1000
_NO_ROUTE = (errno.EHOSTUNREACH, errno.ENETUNREACH)


class NotNow(Exception):
    """The worker cannot run the event yet, through no fault of the event or its handler."""


class Crashed(Exception):
    """The event has killed several processes."""


@dataclass(frozen=True)
class Again:
    """Spend an attempt, and come back after the delay."""

    delay_ms: int


@dataclass(frozen=True)
class Park:
    """Come back after the delay, at no attempt's cost."""

    delay_ms: int
    counts_as_unavailable: bool = False


@dataclass(frozen=True)
class Dead:
    reason: Reason


Outcome = Again | Park | Dead


@dataclass(frozen=True)
class Policy:
    rules: RetryRules
    default: Retry
    tiers_ms: Sequence[int]
    """The delays of the consumer's retry queues, ascending. A longer wait is in the outbox."""

    def at_least(self, delay_ms: int) -> int:
        return next((tier for tier in self.tiers_ms if tier >= delay_ms), delay_ms)

    def parking(self, parks: int) -> int:
        delays = sorted(self.default.delays_ms)
        return delays[min(parks, len(delays) - 1)]


_DEAD_AT_ONCE: dict[type[Exception], Reason] = {
    Permanent: "permanent",
    Malformed: "malformed",
    InvalidData: "invalid_data",
    Crashed: "crash",
}


def decide(
    error: BaseException,
    journey: Journey,
    policy: Policy,
    *,
    breaker_closed: bool = True,
    chance: float = 0.5,
) -> Outcome:
    """`chance`, from 0 to below 1, picks among the waits of a rule with jitter."""
    for kind, reason in _DEAD_AT_ONCE.items():
        if isinstance(error, kind):
            return Dead(reason)

    if isinstance(error, NotNow):
        return Park(policy.parking(journey.parks // 8))  # Mostly a lease, which ends soon.
    if unavailable := _unavailable(error):
        if breaker_closed and journey.unavailable_ms >= UNAVAILABLE_LIMIT_MS:
            return Dead("unavailable")
        wait_ms = policy.at_least(max(unavailable.retry_after_ms, policy.parking(journey.parks)))
        return Park(wait_ms, counts_as_unavailable=breaker_closed)

    asked_ms = error.milliseconds if isinstance(error, RetryAfter) else 0
    if not breaker_closed:  # In an outage any error may be the outage's doing.
        return Park(policy.at_least(max(asked_ms, policy.parking(journey.parks))))
    waits_ms = rule_for(error, policy.rules, policy.default).choices_ms(journey.attempt)
    if not waits_ms:
        return Dead("exhausted")
    if isinstance(error, RetryAfter):
        return Again(policy.at_least(asked_ms))
    return Again(waits_ms[int(chance * len(waits_ms))])


def is_outage(error: BaseException) -> bool:
    """Whether the error says that the whole consumer cannot work, and so feeds its breaker."""
    unavailable = _unavailable(error)
    return unavailable is not None and unavailable.destination is None


def _unavailable(error: BaseException) -> Unavailable | None:
    """What the nearest cause that has a meaning says is down."""
    for cause in causes(error):
        if isinstance(cause, Unavailable):
            return cause
        if isinstance(cause, Permanent | RetryAfter):
            return None
        if isinstance(cause, ConnectionRefusedError | ServerAway):
            return Unavailable()
        if isinstance(cause, OSError) and cause.errno in _NO_ROUTE:
            return Unavailable()
    return None


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error and all that led to it: clients wrap a refused connection in their own class."""
    seen: set[int] = set()
    waiting = [error]
    while waiting:
        cause = waiting.pop()
        if id(cause) not in seen:
            seen.add(id(cause))
            yield cause
            waiting.extend(filter(None, [cause.__cause__ or cause.__context__]))
            if isinstance(cause, BaseExceptionGroup):
                waiting.extend(cause.exceptions)
