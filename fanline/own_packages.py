"""fanline's other top-level packages have names that a user's project may have too."""

import sys
from pathlib import Path

NAMES = ("consumers", "migrations", "operations", "outbox_relay", "producers", "topology")
ROOT = Path(__file__).resolve().parents[1]


def are_hidden_by(directory: Path) -> bool:
    files = (file for name in NAMES for file in (f"{name}.py", f"{name}/__init__.py"))
    return directory.resolve() != ROOT and any((directory / file).exists() for file in files)


def prefer() -> None:
    """Moves a directory that hides them, such as one on PYTHONPATH, to the end of the path."""
    sys.path.sort(key=lambda entry: are_hidden_by(Path(entry)))
