"""The ids of users, posts and other rows: BIGINTs, which JSON carries as strings or numbers."""

import re
from typing import Annotated

import msgspec

MAX_ID = 2**63 - 1


def _decimals_up_to(largest: int) -> str:
    """A pattern for the digits of 0 to `largest`, so that a schema can state the exact range."""
    digits = str(largest)
    full_length = [
        f"{digits[:place]}[0-{int(digit) - 1}][0-9]{{{len(digits) - place - 1}}}"
        for place, digit in enumerate(digits)
        if digit != "0"
    ]
    return f"^(?:[0-9]{{1,{len(digits) - 1}}}|{'|'.join(full_length)}|{digits})$"


ID_PATTERN = _decimals_up_to(MAX_ID)
_ID = re.compile(ID_PATTERN)

WireId = (
    Annotated[int, msgspec.Meta(ge=0, le=MAX_ID)] | Annotated[str, msgspec.Meta(pattern=ID_PATTERN)]
)
"""An id inside an event's data. `int()` of it always fits a BIGINT."""


class ErasedUser(msgspec.Struct):
    """The data of `user.erased`, which every consumer handles."""

    user_id: WireId


def parse_id(given: object) -> int | None:
    """The id that a number or plain digits stand for, or None."""
    if isinstance(given, str):
        return int(given) if _ID.fullmatch(given) else None
    return given if type(given) is int and 0 <= given <= MAX_ID else None
