"""The routes that read dead letters."""

import hashlib
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Response
from pydantic import Field

from fanline import dead_letters
from fanline.dead_letters.bodies import PREVIEW_BYTES, indented, text_of
from fanline.dead_letters.export import Format
from fanline.dead_letters.selection import Selection, State
from fanline.producers.ids import MAX_ID
from fanline.web.admin.calls import AdminCall, Call, Parameters, answer
from fanline.web.admin.long_work import LINES, download
from fanline.web.admin.picking import (
    Filters,
    LetterId,
    archive_first,
    at_of,
    find_letter,
    no_such_letter,
    only,
)

_MAX_PAGE = 1000

router = APIRouter(prefix="/dead-letters")


class Paging(Parameters):
    limit: int = Field(50, ge=1, le=_MAX_PAGE)
    before: int | None = Field(None, ge=0, le=MAX_ID, description="The last page's `next_before`.")


class Listing(Filters, Paging):
    state: State | None = None


class Grouping(Filters):
    state: State | None = None
    limit: int = Field(100, ge=1, le=_MAX_PAGE)


class Export(Filters):
    state: State | None = None
    format: Format = "jsonl"


@router.get("")
async def list_dead_letters(call: Call, wanted: Annotated[Listing, Query()]) -> Response:
    """Newest first. Open ones, unless you give ids or a state."""
    selection, at = await _shown(call, wanted)
    async with dead_letters.snapshot(call.db):
        total = await dead_letters.count(call.db, selection)
        found = await dead_letters.page(
            call.db, selection, limit=wanted.limit + 1, before=wanted.before
        )
    page, more = found[: wanted.limit], len(found) > wanted.limit
    return answer(
        {
            "dead_letters": page,
            "total": total,
            "next_before": page[-1].id if more else None,
            "at": at,
        }
    )


@router.get("/groups")
async def group_dead_letters(call: Call, wanted: Annotated[Grouping, Query()]) -> Response:
    """By consumer, error type and the place in the code, the largest first."""
    selection, at = await _shown(call, wanted)
    groups = await dead_letters.groups(call.db, selection, limit=wanted.limit)
    return answer({"groups": groups, "at": at})


@router.get("/history")
async def list_actions(call: Call, wanted: Annotated[Paging, Query()]) -> Response:
    """Who replayed, edited, discarded, purged or exported what, newest first."""
    actions = await dead_letters.recent_actions(call.db, limit=wanted.limit, before=wanted.before)
    return answer({"actions": actions})


@router.get("/export", responses={200: {"content": {LINES: {}, "text/csv": {}}}})
async def export_dead_letters(call: Call, wanted: Annotated[Export, Query()]) -> Response:
    selection = wanted.selection(wanted.state)
    await archive_first(call)
    pieces = dead_letters.export(call.db, selection, wanted.format, actor=call.actor)
    name, kind = f"dead-letters.{wanted.format}", "text/csv" if wanted.format == "csv" else LINES
    return download(call, pieces, name, kind)


@router.get("/{letter_id}")
async def show_dead_letter(call: Call, letter_id: LetterId) -> Response:
    at = at_of(await dead_letters.pinned(call.db, only(letter_id)))
    letter = await _details(call, letter_id)
    fields = msgspec.structs.asdict(letter)
    head = fields.pop("head")
    whole = len(head) == letter.body_bytes
    readable = indented(head) if whole else head[:PREVIEW_BYTES]
    return answer(
        {
            **fields,
            "body": text_of(head) if whole else None,
            "preview": readable.decode(errors="backslashreplace"),
            "etag": etag_of(head) if whole else None,
            "at": at,
        }
    )


@router.get("/{letter_id}/body", responses={200: {"content": {"application/octet-stream": {}}}})
async def download_body(call: Call, letter_id: LetterId, original: bool = False) -> Response:
    """The exact bytes; with `original`, as they were before any edit."""

    async def pieces() -> AsyncGenerator[bytes]:
        async with dead_letters.snapshot(call.db):
            letter = await _details(call, letter_id)
            async for chunk in dead_letters.body_chunks(call.db, letter, original=original):
                yield chunk

    await find_letter(call, letter_id)
    return download(call, pieces(), f"dead-letter-{letter_id}.json", "application/octet-stream")


def etag_of(body: bytes) -> str:
    return f'"{hashlib.sha256(body).hexdigest()}"'


async def _shown(call: AdminCall, wanted: Listing | Grouping) -> tuple[Selection, str]:
    selection = await wanted.pinned(call, wanted.state)
    if selection.state == "open":
        return selection, at_of(selection)
    # A letter that changes its state at this moment must not be missing from a list of all.
    return replace(selection, as_of=wanted.counted_at), at_of(selection)


async def _details(call: AdminCall, letter_id: int) -> dead_letters.Details:
    if found := [letter async for letter in dead_letters.details(call.db, only(letter_id))]:
        return found[0]
    raise no_such_letter(letter_id)
