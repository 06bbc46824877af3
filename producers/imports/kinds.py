"""What can be imported: each kind's fields, and the headers that they go by."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from fanline.consumers.push.providers import OPTION_NAMES
from fanline.producers.imports.devices import DeviceCheck
from fanline.producers.imports.values import read_flag, read_id, read_text

Row = list[Any]
"""A line number, then one value for each field."""


@dataclass(frozen=True)
class Field:
    name: str
    sql_type: str | None
    """None for a field that the kind's check folds into another."""
    read: Callable[[str], object] | None
    """None for a time, whose reader depends on the import's options."""
    required: bool = True


@dataclass(frozen=True)
class Kind:
    name: str
    """Its rows go to the SQL function `fanline.import_<name>`."""
    fields: tuple[Field, ...]
    """In the order of that function's arguments, with the ids first."""
    spellings: tuple[Mapping[str, str], ...]
    """Sets of header names, tried in turn: in lower case, without signs or a closing `id`."""
    question: str
    tables: tuple[str, ...]
    """The ones that an import fills."""
    has_free_text: bool = False
    counts_later: bool = False
    """Whether its function takes `count_later`."""
    make_check: Callable[[], Callable[[Row], Row | str]] | None = None
    """The check sees a whole row, and gives the row to store or the reason to reject it."""

    @property
    def required(self) -> list[str]:
        return [field.name for field in self.fields if field.required]

    @property
    def id_count(self) -> int:
        return sum(field.read is read_id for field in self.fields)

    @property
    def arguments(self) -> dict[str, str]:
        return {field.name: field.sql_type for field in self.fields if field.sql_type}


def _id(name: str) -> Field:
    return Field(name, "bigint", read_id)


def _pair_spellings(
    actor: tuple[str, str], other: tuple[str, str], **optional: str
) -> tuple[dict[str, str], ...]:
    """`user` and its like take their meaning from the column beside them."""
    (actor_field, actor_names), (other_field, other_names) = actor, other
    pairs = (
        (actor_names, other_names),
        (actor_names, f"{_USER} {_TARGET}"),
        (f"{_USER} {_SOURCE}", other_names),
        (_SOURCE, _TARGET),
        (_USER, "target"),
    )
    return tuple({actor_field: one, other_field: two, **optional} for one, two in pairs)


_USER = "user account uid member profile"
_SOURCE = "from source src"
_TARGET = "to target dst dest destination"
_CREATED = "createdat created createdon createddate creationdate insertedat timestamp"
_DERIVED = ("timeline_entries", "timeline_floors", "author_totals", "author_hours")
_CREATED_AT = Field("created_at", "timestamptz", None, required=False)

FOLLOWS = Kind(
    "follows",
    (_id("follower_id"), _id("followee_id"), _CREATED_AT),
    _pair_spellings(
        ("follower_id", "follower followedby subscriber fan"),
        ("followee_id", "followee followed following follows leader"),
        created_at=f"{_CREATED} followedat",
    ),
    question="who follows whom",
    tables=("follows", "follower_counts", *_DERIVED),
    counts_later=True,
)
BLOCKS = Kind(
    "blocks",
    (_id("blocker_id"), _id("blocked_id")),
    _pair_spellings(("blocker_id", "blocker blockedby"), ("blocked_id", "blocked blockee blocks")),
    question="who blocks whom",
    tables=("blocks",),
)
MUTES = Kind(
    "mutes",
    (_id("muter_id"), _id("muted_id")),
    _pair_spellings(("muter_id", "muter mutedby"), ("muted_id", "muted mutee mutes")),
    question="who mutes whom",
    tables=("mutes",),
)
USERS = Kind(
    "users",
    (
        _id("id"),
        Field("verified", "boolean", read_flag, required=False),
        Field("push", "boolean", read_flag, required=False),
    ),
    (
        {
            "id": f"id {_USER}",
            "verified": "verified isverified",
            "push": "push pushenabled pushnotifications",
        },
    ),
    question="which one is the user's id",
    tables=("users",),
)
POSTS = Kind(
    "posts",
    (_id("id"), _id("author_id"), Field("body", "text", read_text), _CREATED_AT),
    (
        {
            "id": "id post status tweet",
            "author_id": f"author poster {_USER}",
            "body": "body text content message fulltext",
            "created_at": f"{_CREATED} postedat posted publishedat published date datetime time",
        },
    ),
    question="which ones are the post's id, its author and its text",
    tables=("posts", *_DERIVED),
    has_free_text=True,
)
DEVICES = Kind(
    "devices",
    (
        _id("user_id"),
        Field("provider", "text", read_text),
        Field("address", "text", read_text),
        Field("options", "jsonb", read_text, required=False),
        *(Field(name, None, read_text, required=False) for name in OPTION_NAMES),
    ),
    tuple(
        {
            "user_id": f"owner {_USER}",
            "provider": "provider service",
            "address": address,
            "options": "options keys",
            **{name: name.replace("_", "") for name in OPTION_NAMES},
        }
        # Beside an address, `token` is ntfy's access token.
        for address in ("address url endpoint", "token devicetoken pushtoken registration")
    ),
    question="which ones are the user, the provider and the address",
    tables=("devices",),
    make_check=DeviceCheck,
)

KINDS = {kind.name: kind for kind in (FOLLOWS, POSTS, BLOCKS, MUTES, USERS, DEVICES)}
