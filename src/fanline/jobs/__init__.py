"""A scheduled job, and one run of it as the job's function sees it."""

import inspect
import re
from collections.abc import Awaitable, Callable, Generator, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import msgspec

from fanline.errors import Permanent, UsageError
from fanline.jobs.schedule import Schedule
from fanline.payload import encode_payload

EVENT_TYPE_PREFIX = "fanline.job."
MAX_CHECKPOINT_BYTES = 64 * 1024

Parent = str | Callable[..., Any]


class _Saved:
    """What `save` returns when it has finished already. It may be awaited, and need not be."""

    def __await__(self) -> Generator[None, None, None]:
        yield from ()


@dataclass
class JobRun:
    """One tick of one job. To test a job, call it with `JobRun("name", tick)`."""

    job: str
    tick: datetime
    """The time that it was due, in UTC."""
    checkpoint: Any = None
    """What `save` or `continue_with` was last given in this run, as JSON gives it back."""
    attempt: int = 1
    step: int = 0
    """How often the run has continued."""
    continues: bool = field(default=False, init=False)
    _store: Callable[[str], Awaitable[None] | None] | None = field(default=None, repr=False)

    def save(self, checkpoint: object) -> Awaitable[None]:
        """Commits a checkpoint, for a retry, a crash or a replay to resume from. External only.

        An `async def` job awaits it. In a plain job it blocks until the commit.
        """
        stored = checkpoint_json(checkpoint)
        saving = self._store(stored) if self._store else None
        self.checkpoint = msgspec.json.decode(stored)
        return saving or _Saved()

    def continue_with(self, checkpoint: object) -> None:
        """Makes this call one step. When it returns, the checkpoint commits and another follows."""
        self.checkpoint = msgspec.json.decode(checkpoint_json(checkpoint))
        self.continues = True


@dataclass(frozen=True, eq=False)
class Job:
    name: str
    function: Callable[..., Any]
    transactional: bool
    schedule: Schedule
    after: tuple[Parent, ...]
    catch_up: bool

    @property
    def event_type(self) -> str:
        return EVENT_TYPE_PREFIX + self.name


def define_job(
    function: Callable[..., Any],
    schedule: Schedule,
    name: str | None,
    after: Parent | Iterable[Parent],
    catch_up: bool,
) -> Job:
    name = getattr(function, "__name__", "") if name is None else name
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]{0,63}", name, re.A):
        raise UsageError(
            f"{name!r:.80} cannot name a job. Pass name= with up to 64 ASCII letters, digits, "
            "`.`, `-` and `_`."
        )
    parents = (after,) if isinstance(after, str) or not isinstance(after, Iterable) else (*after,)
    if not all(isinstance(parent, str) or callable(parent) for parent in parents):
        raise UsageError(f"The job {name} has after={after!r:.80}. List job functions or names.")
    return Job(name, function, _takes_db(function, name), schedule, parents, catch_up)


def checkpoint_json(checkpoint: object) -> str:
    try:
        encoded = encode_payload(checkpoint)
    except UsageError as error:
        raise Permanent(f"The checkpoint cannot be saved. {error}") from None
    if len(encoded) > MAX_CHECKPOINT_BYTES:
        raise Permanent(
            f"The checkpoint is {len(encoded):,} bytes as JSON, above the limit of "
            f"{MAX_CHECKPOINT_BYTES:,}. Save a position, and keep the data in a table."
        )
    return encoded.decode()


def _takes_db(function: Callable[..., Any], name: str) -> bool:
    if not (inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)):
        for parameters in (("run",), ("run", "db")):
            with suppress(TypeError):
                inspect.signature(function).bind(*parameters)
                return "db" in parameters
    raise UsageError(
        f"The job {name} has the wrong form. Write `def job(run)`, or `def job(run, db)` for work "
        "that commits exactly once, with or without `async`, and with no `yield`."
    )
