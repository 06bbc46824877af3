"""The runbook's sections, for a console with no internet. `runbook.md` links to the manual's."""

import re
from dataclasses import dataclass
from pathlib import Path

from fanline.maintenance.monitoring.concerns import EVERY_KIND


@dataclass(frozen=True)
class Section:
    kind: str
    title: str
    markdown: str


def section(name: str) -> Section | None:
    """By a concern's `kind` or its `runbook`."""
    text = Path(__file__).with_suffix(".md").read_text("utf-8")
    sections = dict(re.findall(r"^## (\w+)\n(.*?)(?=^## |\Z)", text, re.M | re.S))
    for kind, known in EVERY_KIND.items():
        if name in (kind, known.anchor):
            return Section(kind, known.alert, sections[known.alert].strip())
    return None
