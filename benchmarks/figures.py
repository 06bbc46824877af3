"""A measured figure with its target, and the table that ends a benchmark."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from fanline.cli.output import print_table


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str = ""
    at_most: float | None = None
    at_least: float | None = None

    @property
    def target(self) -> str:
        if self.at_most is not None:
            return f"at most {self.at_most:g}"
        return "" if self.at_least is None else f"at least {self.at_least:g}"

    @property
    def missed(self) -> bool:
        too_high = self.at_most is not None and self.value > self.at_most
        return too_high or (self.at_least is not None and self.value < self.at_least)

    def __str__(self) -> str:
        whole = self.value >= 100 or self.value == int(self.value)
        return f"{self.value:,.{0 if whole else 3}f} {self.unit}"


def positive(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 10_000_000:
        raise argparse.ArgumentTypeError("give a whole number from 1 to 10000000")
    return int(text)


def print_figures(figures: Sequence[Figure]) -> None:
    rows = [(each.name, str(each), each.target, "missed" * each.missed) for each in figures]
    print_table(("figure", "measured", "target", ""), rows)


def conclude(figures: Sequence[Figure]) -> NoReturn:
    """Exits with 1 if a target was missed."""
    print_figures(figures)
    sys.exit(any(figure.missed for figure in figures))
