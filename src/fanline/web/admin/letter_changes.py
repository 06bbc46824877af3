"""The routes that edit, replay, discard and purge dead letters."""

from dataclasses import asdict, replace
from datetime import timedelta
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Response
from pydantic import Field

from fanline import dead_letters
from fanline.dead_letters import Replay, ReplayOptions, Selection
from fanline.dead_letters.selection import settled_at
from fanline.dead_letters.storing import mark_all_done
from fanline.errors import FanlineError, UsageError
from fanline.web.admin.calls import AdminCall, Call, Parameters, answer
from fanline.web.admin.letter_reads import etag_of
from fanline.web.admin.long_work import Watch, carry_out
from fanline.web.admin.picking import Filters, LetterId, archive_first, at_of, find_letter, only
from fanline.web.routing import Problem

_MAX_HOURS = 24 * 365 * 10

router = APIRouter(prefix="/dead-letters")


def _takes(media_type: str, kind: str) -> dict[str, Any]:
    """Describes a body that is read raw, so that its numbers keep their digits."""
    return {"requestBody": {"required": True, "content": {media_type: {"schema": {"type": kind}}}}}


class Change(Parameters):
    note: str = Field("", max_length=1000, description="Why, for the record.")
    dry_run: bool = False


class BulkChange(Filters, Change):
    all: bool = Field(False, description="Needed when there is no filter.")

    async def chosen(self, call: AdminCall) -> Selection:
        if not (self.selection().is_narrowed or self.all or self.until):
            raise UsageError("Say which letters: give `id`, a filter, or `all=true`.")
        selection = await self.pinned(call, "open")
        try:
            await dead_letters.require_known(call.db, selection)
        except FanlineError as error:
            raise Problem(404, str(error)) from error
        return selection


class OneReplay(Change):
    wait: bool = Field(False, description="Answer only when the event is done or dead again.")


class BulkReplay(BulkChange):
    limit: int | None = None
    rate: float | None = Field(None, description="Events per second.")
    max_deaths: int = Field(0, description="It halts when more than these die again.")
    wait: bool = Field(True, description="False queues them all, with no trial and no halt.")
    patience: float = Field(300, gt=0, description="Seconds to wait while nothing moves.")


class Purge(Filters, Change):
    older_than_hours: float = Field(24, ge=0, le=_MAX_HOURS)
    include_open: bool = Field(False, description="First discard the open ones of that age.")


@router.post("/retry")
async def replay_dead_letters(call: Call, wanted: Annotated[BulkReplay, Query()]) -> Response:
    """Tries a few first, and halts if they die again. Closing the connection cancels it."""
    own = {"limit", "rate", "max_deaths", "wait", "patience", "dry_run", "note"}
    options = ReplayOptions(**wanted.model_dump(include=own))
    selection = await wanted.chosen(call)

    async def work(watch: Watch) -> object:
        return asdict(await _replay(call, selection, options, watch)) | {"at": at_of(selection)}

    return await carry_out(call, work)


@router.post("/{letter_id}/retry")
async def replay_dead_letter(
    call: Call, letter_id: LetterId, wanted: Annotated[OneReplay, Query()]
) -> Response:
    """Sends the event to its own consumer again, with fresh attempts."""
    options = ReplayOptions(wait=wanted.wait, dry_run=wanted.dry_run, note=wanted.note)

    async def work(watch: Watch) -> Replay:
        result = await _replay(call, only(letter_id), options, watch)
        if result.skips:
            raise FanlineError(result.skips[0].why)
        return result

    await _require_open(call, letter_id)
    return await carry_out(call, work)


@router.post("/discard")
async def discard_dead_letters(call: Call, wanted: Annotated[BulkChange, Query()]) -> Response:
    """Gives up on them for good. The consumer skips these events if they come again."""
    return await carry_out(call, partial(_discard, call, await wanted.chosen(call), wanted))


@router.post("/{letter_id}/discard")
async def discard_dead_letter(
    call: Call, letter_id: LetterId, wanted: Annotated[Change, Query()]
) -> Response:
    await _require_open(call, letter_id)
    return await carry_out(call, partial(_discard, call, only(letter_id), wanted))


@router.delete("")
async def purge_dead_letters(call: Call, wanted: Annotated[Purge, Query()]) -> Response:
    """Deletes the letters that were resolved more than `older_than_hours` ago."""
    wanted.selection()  # A wrong filter is refused before any work.
    await archive_first(call)
    if not wanted.counted_at:
        await mark_all_done(call.db)
    as_of = wanted.counted_at or await settled_at(call.db)
    selection = wanted.selection("any", as_of)
    cutoff = as_of - timedelta(hours=wanted.older_than_hours)
    long_dead = replace(selection, until=min(cutoff, selection.until or cutoff))

    async def work(watch: Watch) -> object:
        common: dict[str, Any] = {**_common(call, wanted), "progress": watch.count}
        purged = await dead_letters.purge(call.db, selection, resolved_before=cutoff, **common)
        discarded = 0
        if wanted.include_open:
            given_up = replace(long_dead, state="discarded")
            purged += await dead_letters.purge(call.db, given_up, **common)
            if wanted.dry_run:  # It has counted these twice.
                purged -= await dead_letters.purge(
                    call.db, given_up, resolved_before=cutoff, **common
                )
            discarded = await dead_letters.discard(call.db, long_dead, and_purge=True, **common)
        counts = {"purged": purged + discarded, "discarded": discarded}
        return {**counts, "dry_run": wanted.dry_run, "at": at_of(selection)}

    return await carry_out(call, work)


@router.patch("", openapi_extra=_takes("application/json-patch+json", "array"))
async def patch_dead_letters(call: Call, wanted: Annotated[BulkChange, Query()]) -> Response:
    """Applies a JSON patch (RFC 6902) to each envelope, and skips those that it does not fit."""
    document, selection = await call.request.body(), await wanted.chosen(call)

    async def work(watch: Watch) -> object:
        edits = await dead_letters.patch(
            call.db, selection, document, progress=watch.count, **_common(call, wanted)
        )
        return asdict(edits) | {"at": at_of(selection)}

    return await carry_out(call, work)


@router.put("/{letter_id}/body", openapi_extra=_takes("application/json", "object"))
async def edit_dead_letter(
    call: Call,
    letter_id: LetterId,
    wanted: Annotated[Change, Query()],
    if_match: Annotated[str | None, Header(description="The letter's `etag`.")] = None,
) -> Response:
    """Replaces the body. The original is kept."""
    body, based_on = await call.request.body(), None
    await _require_open(call, letter_id)
    if if_match is not None:
        based_on = await dead_letters.editable_body(call.db, letter_id)
        if etag_of(based_on) != if_match:
            raise Problem(412, "Somebody edited this letter meanwhile. Look at it again.")
    common = _common(call, wanted)
    return answer(await dead_letters.edit(call.db, letter_id, body, based_on=based_on, **common))


@router.post("/{letter_id}/restore")
async def restore_dead_letter(
    call: Call, letter_id: LetterId, wanted: Annotated[Change, Query()]
) -> Response:
    """Undoes all its edits."""
    await _require_open(call, letter_id)
    return answer(await dead_letters.restore(call.db, letter_id, **_common(call, wanted)))


async def _replay(
    call: AdminCall, selection: Selection, options: ReplayOptions, watch: Watch
) -> Replay:
    watch.report(Replay())
    return await dead_letters.replay(
        call.settings,
        selection,
        options,
        actor=call.actor,
        progress=watch.report,
        cancel=watch.cancel,
    )


async def _discard(call: AdminCall, selection: Selection, wanted: Change, watch: Watch) -> object:
    common, selection = _common(call, wanted), await dead_letters.pinned(call.db, selection)
    total = await dead_letters.discard(call.db, selection, progress=watch.count, **common)
    return {"discarded": total, "dry_run": wanted.dry_run, "at": at_of(selection)}


async def _require_open(call: AdminCall, letter_id: int) -> None:
    if (state := (await find_letter(call, letter_id)).state) != "open":
        raise FanlineError(f"Letter {letter_id} is {state}. Only an open letter can be changed.")


def _common(call: AdminCall, wanted: Change) -> dict[str, Any]:
    return {"actor": call.actor, "note": wanted.note, "dry_run": wanted.dry_run}
