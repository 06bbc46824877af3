"""What an app brings to the pipeline, and which apps are installed. The post service is one.

A package names its `App` in the entry point group `fanline.apps`. Every command imports it, so
whatever needs a heavy library comes through a function.
"""

import sys
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.machinery import PathFinder
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fanline.errors import UsageError

if TYPE_CHECKING:
    from fastapi import APIRouter

    from fanline import Consumer
    from fanline.migrations.runner import Schema
    from fanline.store.expiry import Expiry

Consumers = Mapping[str, "Consumer"]


class Command(NamedTuple):
    panel: str
    """Its heading in `fanline --help`."""
    module: str
    """Imported when it is called. It has a function of the command's name, or a Typer `app`."""
    summary: str


@dataclass(frozen=True)
class App:
    title: str
    """Its name in a sentence."""
    consumers: Mapping[str, str]
    """The module of each consumer, by its short name in FANLINE_APP."""
    schema: "Schema"
    commands: Mapping[str, Command]
    routes: Callable[[], "APIRouter"]
    """Served wherever its tables are."""
    expiries: Callable[[Consumers], Mapping[str, "Expiry"]]
    """The retention rule of each table, given the consumers of FANLINE_APP."""
    jobs: Callable[[Consumers], Mapping[str, tuple[str, Callable[..., Awaitable[None]]]]]
    """Each housekeeping job's cron expression and function by its name, given the same."""
    protected: str
    """The consumer for whose backlog the others are shed."""


@cache
def available() -> tuple[App, ...]:
    return tuple(entry.load() for entry in entry_points(group="fanline.apps"))


def module_of(entry: str) -> str:
    """An entry of FANLINE_APP as it is, unless it is the short name of an app's consumer."""
    for app in available():
        if module := app.consumers.get(entry):
            own = PathFinder.find_spec(entry, [str(Path.cwd()), *sys.path])
            if own and own.origin:  # A folder without `__init__.py` has none.
                raise UsageError(
                    f"FANLINE_APP names {entry}, which is both your module and a consumer of "
                    f"{app.title}. Write {own.origin} for yours, or {module} for the other."
                )
            return module
    return entry


def named(entries: Collection[str]) -> list[App]:
    """The apps that have a consumer among these entries of FANLINE_APP."""
    modules = set(map(module_of, entries))
    return [app for app in available() if modules.intersection(app.consumers.values())]
