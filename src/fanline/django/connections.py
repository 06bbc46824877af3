"""Gives handlers the care that Django gives requests. Idle without Django."""

import asyncio
import sys
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import cache, partial
from typing import Any
from weakref import WeakSet

from fanline.postgres.sessions import changes_the_session

_changed: WeakSet[Any] = WeakSet()
"""The connections whose session a call has changed."""
_ORM_THREAD = ThreadPoolExecutor(1, "fanline-django")


def is_set_up() -> bool:
    registry = sys.modules.get("django.apps")
    return bool(registry and registry.apps.apps_ready)


def project_packages() -> set[str]:
    """Those of the installed apps."""
    apps = sys.modules["django.apps"].apps.get_app_configs() if is_set_up() else ()
    return {app.name.partition(".")[0] for app in apps}


def like_a_request(function: Callable[..., Any], *arguments: object) -> Any:
    tidy_up()
    try:
        return function(*arguments)
    finally:
        tidy_up()


class _AsyncCall(Executor):
    """Runs what one async call gives to `sync_to_async`, in the thread that all calls share.

    They share its connections too, until a call changes a session. That one is then its own.
    """

    def __init__(self) -> None:
        self.own: dict[str, Any] = {}

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return _ORM_THREAD.submit(self._run, partial(fn, *args, **kwargs))

    def _run(self, function: Callable[[], Any]) -> Any:
        from django.db import connections

        shared = {alias: connections[alias] for alias in self.own}
        for alias, connection in self.own.items():
            connections[alias] = connection
        try:
            return function()
        finally:
            for connection in connections.all(initialized_only=True):
                connection.queries_log.clear()
                if connection in _changed:
                    self.own[connection.alias] = connection
                    del connections[connection.alias]
            for alias, connection in shared.items():
                connections[alias] = connection


@asynccontextmanager
async def like_an_async_request() -> AsyncIterator[None]:
    """A thread and a connection for each call, as under ASGI, would be too many for PostgreSQL."""
    from asgiref.sync import SyncToAsync, ThreadSensitiveContext

    _watch_connections()
    call, failed = _AsyncCall(), True
    async with ThreadSensitiveContext() as context:
        SyncToAsync.context_to_thread_executor[context] = call
        try:
            yield
            failed = False
        finally:
            del SyncToAsync.context_to_thread_executor[context]
            if failed or call.own:
                await asyncio.wrap_future(call.submit(tidy_up))


def tidy_up() -> None:
    """What Django does as a request begins and ends."""
    if is_set_up():
        from django.core.cache import close_caches
        from django.db import close_old_connections, connections, reset_queries

        _watch_connections()
        reset_queries()
        for connection in connections.all(initialized_only=True):
            if connection in _changed:
                _changed.discard(connection)
                if connection.connection:  # Or Django's own pool would keep it.
                    connection.connection.close()
                connection.close()
        close_old_connections()
        close_caches()


def close_connections() -> None:
    if is_set_up():
        from django.db import connections

        connections.close_all()


@cache
def _watch_connections() -> None:
    from django.db.backends.signals import connection_created

    def watch(connection: Any, **_: object) -> None:
        if _note_statement not in connection.execute_wrappers:
            connection.execute_wrappers.insert(0, _note_statement)

    connection_created.connect(watch, weak=False)


def _note_statement(execute: Callable[..., Any], statement: object, *rest: Any) -> Any:
    connection = rest[-1]["connection"]
    # psycopg's composed statements.
    text = (
        statement.as_string(connection.connection) if hasattr(statement, "as_string") else statement
    )
    if changes_the_session(text):
        _changed.add(connection)
    return execute(statement, *rest)
