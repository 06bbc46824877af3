"""The ids of users and posts: BIGINTs, which JSON carries as strings or numbers."""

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

WireId = (
    Annotated[int, msgspec.Meta(ge=0, le=MAX_ID)] | Annotated[str, msgspec.Meta(pattern=ID_PATTERN)]
)
"""An id inside an event's data. `int()` of it always fits a BIGINT."""
