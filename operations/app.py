"""Loads the consumers that FANLINE_APP names: built-in names, modules and `.py` files."""

import hashlib
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from fanline import Consumer
from fanline.errors import UsageError
from fanline.text import one_line

BUILT_IN = ("timeline", "push", "analytics")


def load_consumers(entries: Iterable[str]) -> dict[str, Consumer]:
    consumers: dict[str, Consumer] = {}
    for entry in entries:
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
    return consumers


def _load(entry: str) -> ModuleType:
    if entry in BUILT_IN:
        return importlib.import_module(f"consumers.{entry}")
    # Last on the path, so that the user's `consumers.py` does not hide fanline's package.
    _append_to_path(Path.cwd())
    file = Path(entry if entry.endswith(".py") else entry.replace(".", "/") + ".py")
    if entry.endswith(".py") and not file.is_file():
        raise UsageError(f"FANLINE_APP names {entry}, but there is no {file.resolve()}. Mend it.")
    try:
        if entry.endswith(".py") or (_is_taken(entry) and file.is_file()):
            return _load_file(file.resolve())
        return importlib.import_module(entry)
    except Exception as error:
        raise UsageError(
            f"FANLINE_APP names {entry}, which fails to load{_place(error)}: "
            f"{type(error).__name__}: {one_line(error, 500)}"
        ) from error


def _is_taken(module: str) -> bool:
    """Whether the user's module has the name of one of fanline's own packages."""
    own = ("consumers", "migrations", "operations", "outbox_relay", "producers", "topology")
    return module.partition(".")[0] in own


def _load_file(file: Path) -> ModuleType:
    name = f"_fanline_app_{hashlib.sha256(bytes(file)).hexdigest()[:12]}"
    if name not in sys.modules:
        _append_to_path(file.parent)
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None and spec.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _append_to_path(directory: Path) -> None:
    if str(directory) not in sys.path:
        sys.path.append(str(directory))


def _place(error: Exception) -> str:
    """The last line of a user's module that was being run."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name == "<module>"]
    return f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
