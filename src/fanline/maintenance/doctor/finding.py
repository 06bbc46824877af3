"""What one check found."""

import re
from dataclasses import dataclass
from typing import Literal

from fanline.text import one_line

Status = Literal["ok", "warning", "failed", "skipped"]


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    detail: str
    """Unless all is well, it ends with the remedy."""

    @classmethod
    def of(cls, check: str, status: Status, detail: object) -> "Finding":
        return cls(check, status, one_line(detail, 2000))


def supported(check: str, version: str, oldest: str) -> Finding:
    if _numbers(version) >= _numbers(oldest):
        return Finding.of(check, "ok", version)
    return Finding.of(check, "failed", f"{version} is too old. Upgrade to {oldest} or later.")


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,9}", version)[:2]]
