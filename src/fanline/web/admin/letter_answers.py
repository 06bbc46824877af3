"""What the routes of dead letters answer, as /docs shows it."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from fanline.dead_letters import Replay
from fanline.dead_letters.browse import Details, Group, Letter
from fanline.dead_letters.editing import Edits
from fanline.web.admin.calls import LINES

At = Annotated[str, Meta(description="Give it as `as_of` to act on just the letters counted here.")]


class Page(Struct):
    dead_letters: list[Letter]
    total: int
    next_before: int | None
    at: At


class Groups(Struct):
    groups: list[Group]
    at: At


class Action(Struct):
    id: int
    action: str
    actor: str
    at: datetime
    letters: int
    selection: str
    note: str


class History(Struct):
    actions: list[Action]


class Discarded(Struct):
    discarded: int
    dry_run: bool
    at: At


class Purged(Discarded):
    purged: int


@dataclass
class Replayed(Replay):
    at: At = ""


@dataclass
class Patched(Edits):
    at: At = ""


_DECODED: dict[str, Any] = dict.fromkeys(("history", "actions"), list[dict[str, Any]])
_DECODED |= dict.fromkeys(("headers", "properties"), dict[str, Any])
Shown = msgspec.defstruct(
    "Shown",
    [
        *(
            (each.name, _DECODED.get(each.name, each.type))
            for each in msgspec.structs.fields(Details)
            if each.name not in Details.not_in_json
        ),
        ("body", str | None),
        ("preview", str),
        ("original_preview", str | None),
        ("etag", str | None),
        ("at", At),
    ],
)


def described(kind: type, *, with_progress: bool = False) -> dict[int | str, dict[str, Any]]:
    """A route's `responses`."""
    [schema], named = msgspec.json.schema_components([kind], ref_template="{name}")

    def inlined(part: Any) -> Any:
        if isinstance(part, dict):
            own = {name: inlined(value) for name, value in part.items() if name != "$ref"}
            return inlined(named[part["$ref"]]) | own if "$ref" in part else own
        return list(map(inlined, part)) if isinstance(part, list) else part

    content = {"application/json": {"schema": inlined(schema)}}
    if with_progress:
        lines = "JSON objects, one a line: many with `progress`, then `result` or `error`."
        content[LINES] = {"schema": {"type": "string", "description": lines}}
    return {200: {"content": content}}


def download(what: str, *media_types: str) -> dict[int | str, dict[str, Any]]:
    schema = {"type": "string", "format": "binary", "description": what}
    return {200: {"content": {kind: {"schema": schema} for kind in media_types}}}
