"""The routes that read and change dead letters."""

import hashlib
from collections.abc import AsyncGenerator
from dataclasses import asdict
from datetime import datetime, timedelta
from typing import Annotated, Any

from fastapi import APIRouter, Header, Path, Query, Response
from pydantic import Field

from fanline import dead_letters
from fanline.dead_letters import Replay, ReplayOptions, browse, editing
from fanline.dead_letters.export import Format
from fanline.dead_letters.masked import masked, preview, shown_body
from fanline.dead_letters.resolving import discard, pinned_for_purge, purge_older
from fanline.dead_letters.selection import Selection, State, moment, pinned, require_known
from fanline.errors import FanlineError, UsageError
from fanline.event import MAX_BIGINT
from fanline.store import consumers, dead_letter_actions
from fanline.web.admin import letter_answers as answers
from fanline.web.admin.calls import LINES, Call, Parameters, answer
from fanline.web.routing import Problem

# RFC 3339's other spelling of UTC. By it, `until` tells an answer's `at` from a time of death.
_AT_ZONE = "-00:00"
LetterId = Annotated[int, Path(ge=0, le=MAX_BIGINT)]

router = APIRouter(prefix="/dead-letters")


class Filters(Parameters):
    id: list[int] = Field([], description="May be repeated.")
    event_id: list[str] = Field([], description="May be repeated.")
    consumer: str | None = None
    task_type: str | None = Field(None, description="Another name for `consumer`.")
    event_type: str | None = None
    source: str | None = Field(None, description="Such as `shop` or `queue celery`.")
    reason: str | None = None
    error: str | None = Field(None, description="Part of the error's type or text, in any case.")
    group: str | None = None
    since: str | None = Field(None, description="Such as 2h, or an ISO 8601 time.")
    until: str | None = Field(None, description="Such as 2h, or an ISO 8601 time.")
    as_of: str | None = Field(None, description="An earlier `at`: only the letters it counted.")

    def selection(self, state: State | None, now: datetime | None = None) -> Selection:
        """Pinned to the time that the caller gave, or else to `now`."""
        if len({self.consumer, self.task_type} - {None}) > 1:
            raise UsageError("`task_type` is another name for `consumer`. Give only one.")
        given = vars(self) | ({} if self.task_type is None else {"consumer": self.task_type})
        is_an_at = self.as_of is None and (self.until or "").endswith(_AT_ZONE)
        at = given.pop("until") if is_an_at else self.as_of
        named = {"ids": tuple(self.id), "event_ids": tuple(self.event_id)}
        return Selection.parse(state, given, as_of=now if at is None else moment(at), **named)

    async def pin(self, call: Call, state: State | None, *, purge: bool = False) -> Selection:
        """Archives first. No letter can join the selection afterwards."""
        given = self.selection(state)  # A wrong filter is refused before any work.
        await call.archive_first()
        pin = pinned_for_purge if purge else pinned
        return self.selection(state, (await pin(call.db, given)).as_of)


class Paging(Parameters):
    limit: int = Field(50, ge=1, le=1000)
    before: int | None = Field(None, ge=0, le=MAX_BIGINT, description="A page's `next_before`.")


class Reading(Filters):
    state: State | None = None

    async def shown(self, call: Call) -> tuple[Selection, str]:
        selection = await self.pin(call, self.state)
        # A letter that changes its state at this moment must not be missing from a list of all.
        shown = selection if selection.state == "open" else self.selection(self.state)
        return shown, _at(selection)


class Listing(Reading, Paging):
    pass


class Grouping(Reading):
    limit: int = Field(100, ge=1, le=1000)


class Export(Reading):
    format: Format = "jsonl"


class Change(Parameters):
    note: str = Field("", max_length=1000, description="Why, for the record.")
    dry_run: bool = False

    def options(self, call: Call) -> dict[str, Any]:
        given = {"note": self.note, "dry_run": self.dry_run}
        return given | {"actor": call.actor, "progress": call.report_count}


class BulkChange(Filters, Change):
    all: bool = Field(False, description="Needed when there is no filter.")

    async def chosen(self, call: Call) -> Selection:
        if not (self.selection("open").is_narrowed or self.all or self.until):
            raise UsageError("Say which letters: give `id`, a filter, or `all=true`.")
        await require_known(call.db, selection := await self.pin(call, "open"))
        return selection


class Returning(Parameters):
    to: str | None = Field(None, description="The queue for foreign letters that name none.")
    watch: float = Field(2, description="Seconds within which a foreign message would die again.")


class OneReplay(Change, Returning):
    wait: bool = Field(False, description="Answer only when the event is done or dead again.")


class BulkReplay(BulkChange, Returning):
    limit: int | None = None
    rate: float | None = Field(None, description="Events per second.")
    max_deaths: int = Field(0, description="It halts when more than these die again.")
    wait: bool = Field(True, description="False queues them all, with no trial and no halt.")
    patience: float = Field(300, gt=0, description="Seconds to wait while nothing moves.")


class Purge(Filters, Change):
    older_than_hours: float = Field(24, ge=0, le=24 * 365 * 10)
    include_open: bool = Field(False, description="First discard the open ones of that age.")


def _raw_body(media_type: str, kind: str) -> dict[str, Any]:
    """Describes a body that is not parsed, so that its numbers keep their digits."""
    return {"requestBody": {"required": True, "content": {media_type: {"schema": {"type": kind}}}}}


@router.get("", responses=answers.described(answers.Page))
async def list_dead_letters(call: Call, wanted: Annotated[Listing, Query()]) -> Response:
    """Newest first. Open ones, unless you give ids or a state."""
    selection, at = await wanted.shown(call)
    async with browse.snapshot(call.db):
        total = await browse.count(call.db, selection)
        found = await browse.page(call.db, selection, limit=wanted.limit + 1, before=wanted.before)
    page = found[: wanted.limit]
    next_before = page[-1].id if len(found) > len(page) else None
    return answer({"dead_letters": page, "total": total, "next_before": next_before, "at": at})


@router.get("/groups", responses=answers.described(answers.Groups))
async def group_dead_letters(call: Call, wanted: Annotated[Grouping, Query()]) -> Response:
    """By consumer, error type, place in the code and kind of message, the largest first."""
    selection, at = await wanted.shown(call)
    return answer({"groups": await browse.groups(call.db, selection, limit=wanted.limit), "at": at})


@router.get("/history", responses=answers.described(answers.History))
async def list_actions(call: Call, wanted: Annotated[Paging, Query()]) -> Response:
    """Who replayed, edited, discarded, purged or exported what, newest first."""
    actions = await dead_letter_actions.recent(call.db, wanted.limit, wanted.before)
    return answer({"actions": actions})


@router.get(
    "/export",
    response_class=Response,
    responses=answers.download("One letter a line, oldest first.", LINES, "text/csv"),
)
async def export_dead_letters(call: Call, wanted: Annotated[Export, Query()]) -> Response:
    selection, _ = await wanted.shown(call)
    pieces = dead_letters.export(call.db, selection, wanted.format, actor=call.actor)
    kind = "text/csv" if wanted.format == "csv" else LINES
    return call.download(pieces, f"dead-letters.{wanted.format}", kind)


@router.get("/{letter_id}", responses=answers.described(answers.Shown))
async def show_dead_letter(call: Call, letter_id: LetterId) -> Response:
    at = _at(await pinned(call.db, Selection()))
    async with browse.snapshot(call.db):
        letter, masks = await browse.details_of(call.db, letter_id), await consumers.masks(call.db)
        shown, original = masked(letter, masks), None
        if letter.original_body_bytes is not None:
            head = await anext(browse.body_chunks(call.db, letter, original=True), b"")
            original = preview(shown_body(head, masks), len(head) == letter.original_body_bytes)
    previews = {"preview": preview(shown.head, shown.is_whole), "original_preview": original}
    etag = _etag(letter.head) if letter.is_whole else None
    return answer(shown.for_json() | previews | {"etag": etag, "at": at})


@router.get(
    "/{letter_id}/body",
    response_class=Response,
    responses=answers.download("The body.", "application/octet-stream"),
)
async def download_body(call: Call, letter_id: LetterId, original: bool = False) -> Response:
    """The exact bytes; with `original`, as they were before any edit."""

    async def pieces() -> AsyncGenerator[bytes]:
        async with browse.snapshot(call.db):
            letter = await browse.details_of(call.db, letter_id)
            async for chunk in browse.body_chunks(call.db, letter, original=original):
                yield chunk

    await require_known(call.db, Selection.of(letter_id))
    return call.download(pieces(), f"dead-letter-{letter_id}.json", "application/octet-stream")


@router.post("/retry", responses=answers.described(answers.Replayed, with_progress=True))
async def replay_dead_letters(call: Call, wanted: Annotated[BulkReplay, Query()]) -> Response:
    """Tries a few first, and halts if they die again. Closing the connection cancels it."""
    options = ReplayOptions(**wanted.model_dump(include=set(vars(ReplayOptions()))))
    selection = await wanted.chosen(call)

    async def work() -> object:
        return asdict(await _replay(call, selection, options)) | {"at": _at(selection)}

    return await call.carry_out(work())


@router.post("/{letter_id}/retry", responses=answers.described(Replay, with_progress=True))
async def replay_dead_letter(
    call: Call, letter_id: LetterId, wanted: Annotated[OneReplay, Query()]
) -> Response:
    """Sends the event to its own consumer again, with fresh attempts, or a message to its queue."""

    async def work() -> Replay:
        result = await _replay(call, Selection.of(letter_id), ReplayOptions(**vars(wanted)))
        if result.skips:
            raise FanlineError(result.skips[0].why)
        return result

    await browse.require_open(call.db, letter_id)
    return await call.carry_out(work())


@router.post("/discard", responses=answers.described(answers.Discarded, with_progress=True))
async def discard_dead_letters(call: Call, wanted: Annotated[BulkChange, Query()]) -> Response:
    """Gives up on them for good. The consumer skips these events if they come again."""
    return await call.carry_out(_discard(call, await wanted.chosen(call), wanted))


@router.post(
    "/{letter_id}/discard", responses=answers.described(answers.Discarded, with_progress=True)
)
async def discard_dead_letter(
    call: Call, letter_id: LetterId, wanted: Annotated[Change, Query()]
) -> Response:
    await browse.require_open(call.db, letter_id)
    selection = await pinned(call.db, Selection.of(letter_id))
    return await call.carry_out(_discard(call, selection, wanted))


@router.delete("", responses=answers.described(answers.Purged, with_progress=True))
async def purge_dead_letters(call: Call, wanted: Annotated[Purge, Query()]) -> Response:
    """Deletes the letters that were resolved more than `older_than_hours` ago."""
    selection = await wanted.pin(call, "any", purge=True)
    age, options = timedelta(hours=wanted.older_than_hours), wanted.options(call)

    async def work() -> object:
        counts = await purge_older(call.db, selection, age, wanted.include_open, **options)
        return {**counts, "dry_run": wanted.dry_run, "at": _at(selection)}

    return await call.carry_out(work())


@router.patch(
    "",
    openapi_extra=_raw_body("application/json-patch+json", "array"),
    responses=answers.described(answers.Patched, with_progress=True),
)
async def patch_dead_letters(call: Call, wanted: Annotated[BulkChange, Query()]) -> Response:
    """Applies a JSON patch (RFC 6902) to each body, and skips those that it does not fit."""
    document, selection = await call.request.body(), await wanted.chosen(call)

    async def work() -> object:
        edits = await editing.patch(call.db, selection, document, **wanted.options(call))
        return asdict(edits) | {"at": _at(selection)}

    return await call.carry_out(work())


@router.put(
    "/{letter_id}/body",
    openapi_extra=_raw_body("application/json", "object"),
    responses=answers.described(editing.Edits),
)
async def edit_dead_letter(
    call: Call,
    letter_id: LetterId,
    wanted: Annotated[Change, Query()],
    if_match: Annotated[str | None, Header(description="The letter's `etag`.")] = None,
) -> Response:
    """Replaces the body. The original is kept."""
    body, based_on = await call.request.body(), None
    if if_match is not None:
        based_on = await editing.editable_body(call.db, letter_id)
        if _etag(based_on) != if_match:
            raise Problem(412, "Somebody edited this letter meanwhile. Look at it again.")
    return answer(await editing.edit(call.db, letter_id, body, based_on, **wanted.options(call)))


@router.post("/{letter_id}/restore", responses=answers.described(editing.Edits))
async def restore_dead_letter(
    call: Call, letter_id: LetterId, wanted: Annotated[Change, Query()]
) -> Response:
    """Undoes all its edits."""
    return answer(await editing.restore(call.db, letter_id, **wanted.options(call)))


async def _replay(call: Call, selection: Selection, how: ReplayOptions) -> Replay:
    call.report(Replay())
    return await dead_letters.replay(
        call.settings, selection, how, actor=call.actor, progress=call.report, cancel=call.cancel
    )


async def _discard(call: Call, selection: Selection, wanted: Change) -> object:
    total = await discard(call.db, selection, **wanted.options(call))
    return {"discarded": total, "dry_run": wanted.dry_run, "at": _at(selection)}


def _at(selection: Selection) -> str:
    """The `at` of an answer that has counted this pinned selection."""
    return f"{selection.as_of:%Y-%m-%dT%H:%M:%S.%f}{_AT_ZONE}"


def _etag(body: bytes) -> str:
    return f'"{hashlib.sha256(body).hexdigest()}"'
