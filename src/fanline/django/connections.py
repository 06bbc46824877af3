"""Gives handlers the care for connections that Django gives requests. Idle without Django."""

import sys
from collections.abc import Awaitable, Callable
from typing import Any


def is_set_up() -> bool:
    registry = sys.modules.get("django.apps")
    return bool(registry and registry.apps.apps_ready)


def like_a_request(function: Callable[..., Any], *arguments: object) -> Any:
    close_stale_connections()
    try:
        return function(*arguments)
    finally:
        close_stale_connections()


async def mending_connections(function: Callable[..., Awaitable[Any]], *arguments: object) -> None:
    """The async ORM works in one shared thread, whose broken connection would stay for ever."""
    try:
        await function(*arguments)
    except Exception:
        from asgiref.sync import sync_to_async

        await sync_to_async(close_stale_connections)()
        raise


def close_stale_connections() -> None:
    if is_set_up():
        from django.db import close_old_connections

        close_old_connections()


def close_connections() -> None:
    if is_set_up():
        from django.db import connections

        connections.close_all()
