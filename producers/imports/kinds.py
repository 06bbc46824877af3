"""What can be imported: each kind's fields, and the headers that they go by."""

from fanline.consumers.push.providers import OPTION_NAMES

# The optional fields' SQL types. The reader folds the fields without one into `options`.
_OPTIONAL = {"created_at": "timestamptz", "verified": "boolean", "push": "boolean"}
_OPTIONAL |= {"options": "jsonb"} | dict.fromkeys(OPTION_NAMES, "")
_USER = "user account uid member profile"
_SOURCE = "from source src"
_TARGET = "to target dst dest destination"
_CREATED = "createdat created createdon createddate creationdate insertedat timestamp"
_DERIVED = ("timeline_entries", "timeline_floors", "author_totals", "author_hours")


class Kind:
    """Its rows go to the SQL function `fanline.import_<name>`, whose arguments are its fields.

    `question` is what an unclear header leaves open. Each spelling gives the header names of every
    field, in lower case and without signs or a closing `id`. They are tried in turn.
    """

    def __init__(
        self, name: str, question: str, *spellings: dict[str, str], fills: tuple[str, ...] = ()
    ) -> None:
        self.name, self.question, self.spellings = name, question, spellings
        self.tables = (name, *fills)
        self.required = [field for field in spellings[0] if field not in _OPTIONAL]
        self.ids = [field for field in self.required if field.endswith("id")]
        types = _OPTIONAL | dict.fromkeys(self.ids, "bigint")
        self.fields = {field: types.get(field, "text") for field in spellings[0]}
        self.has_free_text = "body" in self.fields


def _pairs(actors: str, others: str, **optional: str) -> list[dict[str, str]]:
    """The first name of each is the field's. `user` takes its meaning from the other column."""
    actor, other = (f"{names.split()[0]}_id" for names in (actors, others))
    headers = (
        (actors, others),
        (actors, f"{_USER} {_TARGET}"),
        (f"{_USER} {_SOURCE}", others),
        (_SOURCE, _TARGET),
        (_USER, "target"),
    )
    return [{actor: one, other: two} | optional for one, two in headers]


_FOLLOWS = _pairs(
    "follower followedby subscriber fan",
    "followee followed following follows leader",
    created_at=f"{_CREATED} followedat",
)
_USERS = {
    "id": f"id {_USER}",
    "verified": "verified isverified",
    "push": "push pushenabled pushnotifications",
}
_POSTS = {
    "id": "id post status tweet",
    "author_id": f"author poster {_USER}",
    "body": "body text content message fulltext",
    "created_at": f"{_CREATED} postedat posted publishedat published date datetime time",
}
_DEVICES = {
    "user_id": f"owner {_USER}",
    "provider": "provider service",
    "address": "address url endpoint",
    "options": "options keys",
    **{name: name.replace("_", "") for name in OPTION_NAMES},
}
# Only without an address, beside which `token` is ntfy's access token.
_PHONES = _DEVICES | {"address": "token devicetoken pushtoken registration"}

_ALL = (
    Kind("follows", "who follows whom", *_FOLLOWS, fills=("follower_counts", *_DERIVED)),
    Kind("posts", "which ones are the post's id, its author and its text", _POSTS, fills=_DERIVED),
    Kind("blocks", "who blocks whom", *_pairs("blocker blockedby", "blocked blockee blocks")),
    Kind("mutes", "who mutes whom", *_pairs("muter mutedby", "muted mutee mutes")),
    Kind("users", "which one is the user's id", _USERS),
    Kind("devices", "which ones are the user, the provider and the address", _DEVICES, _PHONES),
)
KINDS = {kind.name: kind for kind in _ALL}
FOLLOWS, DEVICES = KINDS["follows"], KINDS["devices"]
