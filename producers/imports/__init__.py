"""Loads an existing app's history from files. docs/importing.md describes the formats."""

from producers.imports.loader import ImportStopped, Summary, import_file
from producers.imports.problems import Rejection
from producers.imports.reader import Options, follow_pairs
from producers.imports.times import DateOrder

__all__ = [
    "DateOrder",
    "ImportStopped",
    "Options",
    "Rejection",
    "Summary",
    "follow_pairs",
    "import_file",
]
