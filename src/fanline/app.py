"""Loads the consumers that FANLINE_APP names: built-in names, modules and `.py` files."""

import hashlib
import importlib
import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from dotenv import dotenv_values

from fanline import Consumer, apps
from fanline.django.connections import is_set_up
from fanline.errors import UsageError
from fanline.migrations import runner
from fanline.postgres import database
from fanline.postgres.queries import fetch
from fanline.sequels import NOTICE_PREFIX
from fanline.settings import Settings
from fanline.text import one_line

_DJANGO_SETTINGS = "DJANGO_SETTINGS_MODULE"
_NAMES_SETTINGS = re.compile(rf"""{_DJANGO_SETTINGS}["'],\s*["']([\w.]+)["']""")
_SUBSCRIPTIONS = """
    SELECT consumer, event_type FROM fanline.subscriptions JOIN fanline.consumers ON name = consumer
    WHERE retired_at IS NULL AND name <> 'housekeeping'
"""


async def app_entries(settings: Settings) -> tuple[str, ...]:
    """FANLINE_APP. Unset, it means the apps' consumers, unless the installation has only others.

    So a command that is run without the variable adds nothing to a team's own installation.
    """
    if settings.app:
        return settings.app
    async with database.connection(settings) as db:
        modules = tuple(m for app in await runner.wanted(db) for m in app.consumers.values())
        has_tables = await runner.installed(db)
        subscribed = set(await fetch(db, _SUBSCRIPTIONS) if has_tables else ())
    # The types tell an app's consumer from a user's own of the same name.
    offered = {(name, t) for name, each in load_consumers(modules).items() for t in each.handlers}
    return () if subscribed and not subscribed & offered else modules


def load_consumers(entries: Iterable[str]) -> dict[str, Consumer]:
    consumers: dict[str, Consumer] = {}
    for entry in [apps.module_of(entry) for entry in entries]:
        found = [value for value in vars(_load(entry)).values() if isinstance(value, Consumer)]
        if not found:
            raise UsageError(
                f"FANLINE_APP names {entry}, which has no consumer. Create one at its top level: "
                'billing = Consumer("billing").'
            )
        for consumer in found:
            if consumers.setdefault(consumer.name, consumer) is not consumer:
                raise UsageError(
                    f"FANLINE_APP has two consumers named {consumer.name!r}. Rename the one in "
                    f"{entry}."
                )
    for consumer in consumers.values():
        if not consumer.handlers:
            raise UsageError(
                f"Consumer {consumer.name!r} has no handler. Give it one, or add the module that "
                "has its handlers to FANLINE_APP."
            )
        for notice, handler in consumer.handlers.items():
            if (event_type := notice.removeprefix(NOTICE_PREFIX)) not in consumer.handlers:
                raise UsageError(
                    f"{handler.name} is for the dead {event_type!r} events of {consumer!r}, which "
                    "has no handler for that type. Name a type that it handles."
                )
    return consumers


def _load(entry: str) -> ModuleType:
    if any(entry in app.consumers.values() for app in apps.available()):
        return importlib.import_module(entry)  # It needs neither the user's path nor Django.
    file = Path(entry).resolve()
    if entry.endswith(".py") and not file.is_file():
        raise UsageError(f"FANLINE_APP names {entry}, but there is no {file}. Mend it.")
    try:
        if entry.endswith(".py"):
            return _import_file(file)
        _prepare_imports(Path.cwd())
        return importlib.import_module(entry)
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name == "<module>"]
        place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        raise UsageError(
            f"FANLINE_APP names {entry}, which fails to load{place}: "
            f"{type(error).__name__}: {one_line(error, 500)}"
        ) from error


def _prepare_imports(*directories: Path) -> None:
    """Puts them on the import path, and sets up Django if the project has its settings."""
    sys.path += [d for d in dict.fromkeys(map(str, directories)) if d not in sys.path]
    if is_set_up() or not importlib.util.find_spec("django"):
        return
    settings = os.environ.get(_DJANGO_SETTINGS) or dotenv_values(".env").get(_DJANGO_SETTINGS)
    for script in (directory / "manage.py" for directory in directories):
        if not settings and script.is_file():
            settings = next(iter(_NAMES_SETTINGS.findall(script.read_text("utf-8"))), None)
    if settings:
        os.environ[_DJANGO_SETTINGS] = settings
        importlib.import_module("django").setup()


def _import_file(file: Path) -> ModuleType:
    """A file in a package is imported as its module, so that relative imports work."""
    root = next(parent for parent in file.parents if not (parent / "__init__.py").exists())
    _prepare_imports(Path.cwd(), root)
    module = file.parent if file.name == "__init__.py" else file.with_suffix("")
    parts = module.relative_to(root).parts
    if root != file.parent and all(map(str.isidentifier, parts)):
        return importlib.import_module(".".join(parts))
    if file.stem.isidentifier() and _origin_of(file.stem) == str(file):
        return importlib.import_module(file.stem)  # As the app's other modules know it.
    # It is named like some other module, so its path gives it a name.
    name = f"_fanline_app_{hashlib.sha256(bytes(file)).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _origin_of(name: str) -> str | None:
    if name in sys.modules:
        return getattr(sys.modules[name], "__file__", None)
    return getattr(importlib.util.find_spec(name), "origin", None)
