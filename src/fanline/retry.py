"""Retry rules: how long an event waits after each failure.

A new rule is a class method of `Retry` that lists its waits. Their queues follow from that list.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from fanline.durations import LONGEST_MS, Duration, to_milliseconds
from fanline.errors import UsageError

MAX_RETRIES = 1000
# A TTL queue has one fixed delay, so jitter is a choice among three neighbouring queues.
_JITTER_FACTORS = (0.75, 1, 1.25)


@dataclass(frozen=True)
class Retry:
    """One wait per retry. An event that fails after the last wait is dead."""

    delays_ms: tuple[int, ...]
    jitter: bool = False

    def __post_init__(self) -> None:
        _counted(len(self.delays_ms))
        if not all(1 <= delay <= LONGEST_MS / max(_JITTER_FACTORS) for delay in self.delays_ms):
            raise UsageError("A retry delay is out of range. Keep each from 1 ms to 8 years.")

    @classmethod
    def after(cls, *delays: Duration, jitter: bool = False) -> Self:
        """An explicit list: `Retry.after("1s", "1m", "1h")`."""
        return cls(tuple(map(to_milliseconds, delays)), jitter)

    @classmethod
    def fixed(cls, delay: Duration, *, retries: int = 6, jitter: bool = False) -> Self:
        return cls(tuple(to_milliseconds(delay) for _ in _counted(retries)), jitter)

    @classmethod
    def linear(cls, step: Duration, *, retries: int = 6, jitter: bool = False) -> Self:
        return cls(tuple(to_milliseconds(step) * (n + 1) for n in _counted(retries)), jitter)

    @classmethod
    def exponential(
        cls,
        first: Duration = "1s",
        *,
        retries: int = 6,
        factor: float = 2,
        cap: Duration = "24h",
        jitter: bool = False,
    ) -> Self:
        delays, delay = [], float(to_milliseconds(first))
        for _ in _counted(retries):
            delay = min(delay, to_milliseconds(cap))
            delays.append(round(delay))
            delay *= factor
        return cls(tuple(delays), jitter)

    @classmethod
    def never(cls) -> Self:
        return cls(())

    def choices_ms(self, attempt: int) -> tuple[int, ...]:
        """The waits that may follow this attempt; none when the retries are spent."""
        if attempt > len(self.delays_ms):
            return ()
        factors = _JITTER_FACTORS if self.jitter else (1,)
        return tuple(round(self.delays_ms[attempt - 1] * factor) for factor in factors)

    @property
    def tiers_ms(self) -> set[int]:
        """Every wait that needs a queue."""
        return {wait for n in range(len(self.delays_ms)) for wait in self.choices_ms(n + 1)}


RetryRules = Mapping[type[BaseException], Retry]
_OneRule = Retry | Sequence[Duration]
RetryOption = _OneRule | Mapping[type[Exception], _OneRule] | None
"""What `retry=` takes: a rule, a list of delays, or either of them per error type."""


def rules_from(option: RetryOption) -> RetryRules:
    if option is None:
        return {}
    if not isinstance(option, Mapping):
        return {BaseException: _as_rule(option)}
    for kind in option:
        if not (isinstance(kind, type) and issubclass(kind, BaseException)):
            raise UsageError(f"retry= has the key {kind!r}. Use exception classes as its keys.")
    return {kind: _as_rule(rule) for kind, rule in option.items()}


def _as_rule(rule: _OneRule) -> Retry:
    if isinstance(rule, Retry):
        return rule
    if isinstance(rule, str):
        return Retry.after(*rule.split(","))
    if isinstance(rule, Sequence):
        return Retry.after(*rule)
    raise UsageError(
        f"retry={rule!r} is no rule. Pass one such as Retry.exponential(retries=3), or a list of "
        "delays."
    )


def _counted(retries: int) -> range:
    if not 0 <= retries <= MAX_RETRIES:
        raise UsageError(f"A rule has {retries} retries. Give it from 0 to {MAX_RETRIES}.")
    return range(retries)
