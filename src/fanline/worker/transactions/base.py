"""What the worker asks of a transaction, and how an ORM's blocking calls provide it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from fanline.errors import ServerAway, UsageError
from fanline.postgres import drivers
from fanline.postgres.driver_errors import raised_as_psycopg
from fanline.postgres.drivers import Parameters, Rows
from fanline.text import one_line

Hook = Callable[[], object]


class BrokenTransaction(Exception):
    """The handler left its transaction aborted or ended."""


class Transaction(Protocol):
    """Used once. Apart from `call`, it raises psycopg's errors whatever the driver."""

    @property
    def ended(self) -> bool:
        """Whether the handler is known to have ended it, or doomed it."""

    async def begin(self, query: str, parameters: Mapping[str, str]) -> list[str]:
        """Begins it with a query for one column of text."""

    async def execute(self, statement: str, parameters: Parameters) -> Rows: ...

    async def call(self, function: Callable[..., Any], first: object) -> None:
        """Runs `function(first, db)`."""

    async def commit(self, question: str) -> tuple[bool, Sequence[Hook]]:
        """Asks first. Returns the answer, and what is to follow the commit."""

    async def close(self, *, in_use: bool = False, reconnect: bool = False) -> None:
        """Undoes what is not committed.

        in_use: the handler still runs, so cut it off.
        reconnect: it met an outage, which may outlast itself in this connection. Open another.
        """


class Unit(Protocol):
    """A transaction as a library with blocking calls has it."""

    db: Any

    @property
    def ended(self) -> bool: ...

    def begin(self) -> Any:
        """Returns the driver's connection."""

    def flush(self) -> None: ...

    def commit(self) -> Sequence[Hook]: ...

    def detach(self) -> None:
        """Called from another thread, when this one is stuck: its pool must not wait for it."""

    def close(self, reconnect: bool = False) -> None:
        """Works in any state, and raises nothing."""


class OnUnit(ABC):
    """A `Transaction` over a `Unit`. A subclass says where the blocking calls run."""

    def __init__(self, unit: Unit) -> None:
        self._unit = unit

    @abstractmethod
    async def _run(self, function: Callable[..., Any], *arguments: object) -> Any: ...

    @property
    def ended(self) -> bool:
        return self._unit.ended

    async def begin(self, query: str, parameters: Mapping[str, str]) -> list[str]:
        def start() -> Rows:
            self._connect()
            return self._execute(query, parameters)

        with raised_as_psycopg():
            return [text for (text,) in await self._run(start)]

    async def execute(self, statement: str, parameters: Parameters) -> Rows:
        with raised_as_psycopg():
            rows: Rows = await self._run(self._execute, statement, parameters)
        return rows

    async def commit(self, question: str) -> tuple[bool, Sequence[Hook]]:
        def finish() -> tuple[bool, Sequence[Hook]]:
            [(answer,)] = self._execute(question, {})
            return answer, self._unit.commit()

        with raised_as_psycopg():
            committed: tuple[bool, Sequence[Hook]] = await self._run(finish)
        return committed

    def _connect(self) -> Any:
        try:
            return self._unit.begin()
        except UsageError:
            raise
        except Exception as error:  # Each driver and pool has its own classes for this.
            cause = one_line(str(error).partition("\n")[0] or type(error).__name__).rstrip(".")
            raise ServerAway(
                f"Cannot open a handler's transaction: {cause}. Check that PostgreSQL runs, and "
                "the application's database settings."
            ) from error

    def _execute(self, statement: str, parameters: Parameters) -> Rows:
        return drivers.execute(self._unit.db, statement, parameters)
