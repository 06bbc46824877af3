"""Tells the demo's timeline worker which posts to fail, and later to stop."""

import json
from collections.abc import Sequence
from pathlib import Path

FAULTS_FILE = "faults.json"
MENDED_FILE = "mended"


def plant(directory: Path, *, flaky: Sequence[int], doomed: Sequence[int]) -> None:
    """A flaky post fails at its first attempt, and a doomed one until `mend`."""
    (directory / FAULTS_FILE).write_text(json.dumps({"flaky": flaky, "doomed": doomed}))


def mend(directory: Path) -> None:
    (directory / MENDED_FILE).touch()
