"""What one check found."""

import re
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

from fanline.text import one_line

Status = Literal["ok", "warning", "failed", "skipped"]


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    detail: str
    """Unless all is well, it ends with the remedy."""


def _finding(status: Status, check: str, detail: object) -> Finding:
    return Finding(check, status, one_line(detail, 2000))


Findings = AsyncIterator[Finding]
ok = partial(_finding, "ok")
warning = partial(_finding, "warning")
failed = partial(_finding, "failed")


def supported(check: str, version: str, oldest: str) -> Finding:
    found, least = (list(map(int, re.findall(r"\d{1,9}", v)[:2])) for v in (version, oldest))
    if found >= least:
        return ok(check, version)
    return failed(check, f"{version} is too old. Upgrade to {oldest} or later.")
