"""Decides what becomes of a failed delivery. No I/O, no clock and no randomness of its own.

The error's shape says how long to be patient, and the other events say whose fault it is.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from fanline.diagnosis import Diagnosis, Kind
from fanline.retry import Retry, RetryRules
from fanline.retry_state import Reason, RetryState

UNAVAILABLE_LIMIT_MS = 24 * 3600 * 1000
# A lease, or a wait whose length somebody named, is likely to end soon.
_SHORT_PARKS_PER_STEP = 8
# Events that were parked together must not all come back together.
_PARKING_CHOICES = 3

Others = Literal["fine", "failing", "outage"]
"""The handler's other events: none is known to fail; some have failed, with no success since; or
so many have that its breaker is not closed."""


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

    def rule_for(self, diagnosis: Diagnosis) -> Retry:
        return next((self.rules[c] for c in diagnosis.classes if c in self.rules), self.default)

    def at_least(self, delay_ms: int) -> int:
        return next((tier for tier in self.tiers_ms if tier >= delay_ms), delay_ms)

    def parking(self, step: int, chance: float) -> int:
        choices = sorted(self.default.delays_ms)[: step + 1][-_PARKING_CHOICES:]
        return choices[int(chance * len(choices))]


def decide(
    diagnosis: Diagnosis,
    state: RetryState,
    policy: Policy,
    others: Others = "fine",
    chance: float = 0.5,
) -> Outcome:
    """`chance` is a random number from 0 to below 1, which picks among several waits."""
    kind = diagnosis.kind
    if kind is Kind.HOPELESS:
        return Dead(diagnosis.reason)
    if kind is Kind.NOT_NOW:
        return Park(policy.parking(state.parks // _SHORT_PARKS_PER_STEP, chance))

    waits_ms = policy.rule_for(diagnosis).choices_ms(state.attempt)
    excused = others == "outage" or (others == "failing" and not waits_ms)
    if kind is Kind.ORDINARY or (kind is Kind.UNCLEAR and not excused):
        return Again(waits_ms[int(chance * len(waits_ms))]) if waits_ms else Dead("exhausted")

    if others != "outage" and state.unavailable_ms >= UNAVAILABLE_LIMIT_MS:
        return Dead("unavailable")
    step = state.parks // _SHORT_PARKS_PER_STEP if diagnosis.wait_ms else state.parks
    wait_ms = policy.at_least(max(diagnosis.wait_ms, policy.parking(step, chance)))
    return Park(wait_ms, counts_as_unavailable=others != "outage")
