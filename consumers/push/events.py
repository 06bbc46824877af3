"""The events that the push consumer takes."""

import msgspec

from fanline.producers.ids import WireId

PLAN = "push.plan"
SEND = "push.send"


class Audience(msgspec.Struct, frozen=True, gc=False):
    """The followers of a post's author, from one of them onwards."""

    post_id: WireId
    first_follower: WireId = 0


class Delivery(msgspec.Struct, frozen=True, gc=False):
    post_id: WireId
    device_id: WireId


class ErasedUser(msgspec.Struct, frozen=True, gc=False):
    user_id: WireId
