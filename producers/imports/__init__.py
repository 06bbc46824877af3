"""Loads an existing app's history from files. See docs/post-service/importing.md."""

from fanline.producers.imports.loader import ImportStopped, Summary, import_file
from fanline.producers.imports.problems import Rejection
from fanline.producers.imports.reader import Options, follow_pairs
from fanline.producers.imports.times import DateOrder

__all__ = [
    "DateOrder",
    "ImportStopped",
    "Options",
    "Rejection",
    "Summary",
    "follow_pairs",
    "import_file",
]
