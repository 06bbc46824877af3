"""What the benchmark needs to know of a contender: the processes that do each job."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

Job = Literal["pipeline", "light", "retry", "external", "http", "ordered", "limited", "between"]
QUEUE_JOBS: tuple[Job, ...] = ("pipeline", "light", "retry", "external", "between")
Load = Literal["small", "medium", "large"]

Command = Sequence[str]
"""The arguments after `python`."""


@dataclass(frozen=True)
class Commands:
    relay: Command | None
    """Declares the job's queues, and then publishes the outbox."""
    workers: Sequence[Command]
    prepare: Command | None = None
    """Runs to its end before the others start."""
    environment: Mapping[str, str] = field(default_factory=dict)
    at_source: Mapping[str, str] | None = None
    """Between services: both sides run a relay, and the source's has this environment."""


@dataclass(frozen=True)
class Contender:
    name: str
    commands: Callable[[Job], Commands]
    load: Load = "small"
    """A faster one gets more events, so that all runs last about as long."""
    jobs: Collection[Job] = QUEUE_JOBS
