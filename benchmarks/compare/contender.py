"""What the benchmark needs to know of a contender: the processes that do each job."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from fanline import emit_many_async
from fanline.postgres.database import Connection

Job = Literal[
    "pipeline",
    "end_to_end",
    "bystanders",
    "light",
    "retry",
    "external",
    "http",
    "ordered",
    "limited",
    "between",
]
QUEUE_JOBS: tuple[Job, ...] = ("pipeline", "end_to_end", "light", "retry", "external", "between")
Load = Literal["tiny", "small", "medium", "large"]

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
    enqueue: Callable[[Connection, str, Sequence[object]], Awaitable[object]] = emit_many_async
    """Adds events of a type to the writer's open transaction."""
