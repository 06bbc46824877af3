"""Works out which column of a file holds which field, from the header and from `--column`."""

import re
import unicodedata
from collections.abc import Mapping, Sequence

from fanline.errors import UsageError
from fanline.producers.imports.kinds import Kind
from fanline.producers.imports.values import looks_like_id, quoted

Positions = dict[str, int]
"""The index of each field's column. An optional field that the file lacks is left out."""


def squeezed(name: str) -> str:
    """`Follower ID`, `followerId` and `follower_id` are one name."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def _stem(name: str) -> str:
    return re.sub(r"(?<=..)(user|account|node)?id$", "", squeezed(name))


class Columns:
    def __init__(self, kind: Kind, picks: Mapping[str, str]) -> None:
        """A pick is a column's name, or its number from 1, or empty to leave a field unread."""
        self.kind = kind
        self.picks = {self._field_named(name): pick.strip() for name, pick in picks.items()}
        for field in kind.required:
            if self.picks.get(field) == "":
                raise UsageError(f"{kind.name} need {field}. Give it a column's name or number.")

    def is_data(self, cells: Sequence[str]) -> bool:
        return sum(map(looks_like_id, cells)) >= len(self.kind.ids)

    def named_by(self, cells: Sequence[str]) -> Positions | None:
        """`find` for a row that may be no header. Picks by number alone would fit any row."""
        numbered = all(_number(self.picks.get(field, "")) for field in self.kind.required)
        return None if numbered else self.find(cells)

    def in_given_order(self, cells: Sequence[str]) -> Positions | None:
        """For a row without a header. With as many ids as fields, the first id is who acts."""
        required, picks = self.kind.required, self.picks
        ids = [str(number) for number, cell in enumerate(cells, 1) if looks_like_id(cell)]
        if required == self.kind.ids and len(ids) == len(required) and not picks.keys() & required:
            picks = picks | dict(zip(required, ids, strict=True))
        return Columns(self.kind, picks).find([""] * len(cells))

    def find(self, header: Sequence[str]) -> Positions | None:
        """None unless the header leaves one choice for each required field."""
        picked: Positions = {}
        for field, pick in self.picks.items():
            if pick:
                found = _picked(pick, header)
                if len(found) != 1:
                    return None
                picked[field] = found[0]
        if len(set(picked.values())) < len(picked):
            return None
        for spelling in self.kind.spellings:
            positions, torn = dict(picked), False
            for field, names in spelling.items():
                if field not in self.picks:
                    found = _named(field, names.split(), header, taken=set(positions.values()))
                    positions.update((field, index) for index in found)
                    torn |= len(found) > 1
            if all(field in positions for field in self.kind.required):
                return None if torn else positions
        return None

    def advice(self, header: Sequence[str]) -> str:
        """What to say of a header in which `find` failed."""
        shown = ", ".join(quoted(name.strip()) for name in header[:20] if name.strip())
        has = f"Its columns are {shown}" if shown else f"It has {len(header)} unnamed columns"
        for field, pick in self.picks.items():
            if pick and len(_picked(pick, header)) != 1:
                return f"--column {field}={pick} does not name exactly one column. {has}."
        options = " ".join(f"--column {field}=COLUMN" for field in self.kind.required)
        return (
            f"{has}, which leaves open {self.kind.question}. Pick a different one for each "
            f"field, by name or by number from 1: {options}"
        )

    def _field_named(self, name: str) -> str:
        if field := {_stem(field): field for field in self.kind.fields}.get(_stem(name)):
            return field
        known = ", ".join(self.kind.fields)
        raise UsageError(f"--column: {self.kind.name} have no field {name}. They have {known}.")


def _number(pick: str) -> int:
    return int(pick) if re.fullmatch("[0-9]{1,6}", pick) else 0


def _picked(pick: str, header: Sequence[str]) -> list[int]:
    if number := _number(pick):
        return [number - 1] if number <= len(header) else []
    exact = [index for index, name in enumerate(header) if name.strip() == pick]
    return exact or [i for i, name in enumerate(header) if squeezed(name) == squeezed(pick) != ""]


def _named(field: str, stems: list[str], header: Sequence[str], taken: set[int]) -> list[int]:
    """The best candidates: the field's own name beats `user_id`, which beats `user`."""
    found = [i for i, name in enumerate(header) if i not in taken and _stem(name) in stems]
    return (
        [index for index in found if squeezed(header[index]) == squeezed(field)]
        or [index for index in found if squeezed(header[index]).endswith("id")]
        or found
    )
