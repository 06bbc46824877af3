"""What can be imported: each kind's fields, and the headers that they go by."""

from collections.abc import Mapping
from dataclasses import dataclass

from fanline.consumers.push.providers import OPTION_NAMES


@dataclass(frozen=True)
class Kind:
    name: str
    """Its rows go to the SQL function `fanline.import_<name>`."""
    fields: Mapping[str, str]
    """Each argument of that function, with its SQL type."""
    optional: tuple[str, ...]
    spellings: tuple[Mapping[str, str], ...]
    """Sets of header names, tried in turn: in lower case, without signs or a closing `id`."""
    question: str
    """What an unclear header leaves open."""
    also_fills: tuple[str, ...] = ()
    """The tables beside its own."""

    @property
    def required(self) -> list[str]:
        return [field for field in self.fields if field not in self.optional]

    @property
    def ids(self) -> list[str]:
        return [field for field, sql_type in self.fields.items() if sql_type == "bigint"]

    @property
    def has_free_text(self) -> bool:
        return "body" in self.fields


_USER = "user account uid member profile"
_SOURCE = "from source src"
_TARGET = "to target dst dest destination"
_CREATED = "createdat created createdon createddate creationdate insertedat timestamp"
_DERIVED = ("timeline_entries", "timeline_floors", "author_totals", "author_hours")


def _pairs(
    name: str, actors: str, others: str, created_at: str = "", also_fills: tuple[str, ...] = ()
) -> Kind:
    """The first name of each is the field's. `user` takes its meaning from the other column."""
    actor, other = (f"{names.split()[0]}_id" for names in (actors, others))
    time = {"created_at": created_at} if created_at else {}
    headers = (
        (actors, others),
        (actors, f"{_USER} {_TARGET}"),
        (f"{_USER} {_SOURCE}", others),
        (_SOURCE, _TARGET),
        (_USER, "target"),
    )
    fields = {actor: "bigint", other: "bigint"} | dict.fromkeys(time, "timestamptz")
    spellings = tuple({actor: one, other: two} | time for one, two in headers)
    return Kind(name, fields, tuple(time), spellings, f"who {name} whom", also_fills)


FOLLOWS = _pairs(
    "follows",
    "follower followedby subscriber fan",
    "followee followed following follows leader",
    created_at=f"{_CREATED} followedat",
    also_fills=("follower_counts", *_DERIVED),
)
BLOCKS = _pairs("blocks", "blocker blockedby", "blocked blockee blocks")
MUTES = _pairs("mutes", "muter mutedby", "muted mutee mutes")
USERS = Kind(
    "users",
    {"id": "bigint", "verified": "boolean", "push": "boolean"},
    optional=("verified", "push"),
    spellings=(
        {
            "id": f"id {_USER}",
            "verified": "verified isverified",
            "push": "push pushenabled pushnotifications",
        },
    ),
    question="which one is the user's id",
)
POSTS = Kind(
    "posts",
    {"id": "bigint", "author_id": "bigint", "body": "text", "created_at": "timestamptz"},
    optional=("created_at",),
    spellings=(
        {
            "id": "id post status tweet",
            "author_id": f"author poster {_USER}",
            "body": "body text content message fulltext",
            "created_at": f"{_CREATED} postedat posted publishedat published date datetime time",
        },
    ),
    question="which ones are the post's id, its author and its text",
    also_fills=_DERIVED,
)
DEVICES = Kind(
    "devices",
    # A field without a type is no argument: the reader folds it into `options`.
    {"user_id": "bigint", "provider": "text", "address": "text", "options": "jsonb"}
    | dict.fromkeys(OPTION_NAMES, ""),
    optional=("options", *OPTION_NAMES),
    spellings=tuple(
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
)

KINDS = {kind.name: kind for kind in (FOLLOWS, POSTS, BLOCKS, MUTES, USERS, DEVICES)}
