"""The events that the push consumer takes. An id is a JSON string or a number."""

from typing import Annotated

import msgspec

PLAN = "push.plan"
SEND = "push.send"

_MAX_ID = 2**63 - 1
Id = Annotated[int, msgspec.Meta(ge=0)] | Annotated[str, msgspec.Meta(pattern=r"^[0-9]{1,19}$")]


class _Ids(msgspec.Struct, frozen=True, gc=False):
    def __post_init__(self) -> None:
        if max(map(int, msgspec.structs.astuple(self))) > _MAX_ID:
            raise ValueError(f"An id is at most {_MAX_ID}")


class Audience(_Ids, frozen=True):
    """The followers of a post's author, from one of them onwards."""

    post_id: Id
    first_follower: Id = 0


class Delivery(_Ids, frozen=True):
    post_id: Id
    device_id: Id


class ErasedUser(_Ids, frozen=True):
    user_id: Id
