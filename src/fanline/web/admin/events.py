"""The routes that show and steer what is failing, and that find, trace and erase events."""

from collections.abc import Awaitable, Callable
from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import Field

from fanline.dead_letters import moment
from fanline.errors import FanlineError
from fanline.maintenance import events, failing
from fanline.maintenance.accounting.tracing import MAX_KEY_EVENTS, KeyTrace, trace_key
from fanline.maintenance.events import Erasure, Page, Search
from fanline.maintenance.events.finding import MAX_PAGE
from fanline.maintenance.failing import Choice, Failing, Outcome
from fanline.maintenance.failing.listing import State
from fanline.web.admin.calls import AdminCall, Call, Parameters, answer

_TIME = "Such as 2h, or an ISO 8601 time."

router = APIRouter()


class FailingFilters(Parameters):
    consumer: str | None = None
    limit: int = Field(100, ge=1, le=1000, description="How many groups.")


class FailingChange(Parameters):
    group: str | None = None
    consumer: str | None = None
    state: State | None = None
    event_id: list[str] = Field([], description="May be repeated.")
    as_of: str | None = Field(None, description="An earlier `as_of`: only the events it showed.")
    dry_run: bool = False

    async def carry_out(
        self, call: AdminCall, action: Callable[..., Awaitable[Outcome]]
    ) -> Response:
        choice = Choice(
            as_of=None if self.as_of is None else moment(self.as_of),
            group=self.group,
            consumer=self.consumer,
            state=self.state,
            event_ids=tuple(self.event_id),
        )

        async def work() -> Outcome:
            options = {"actor": call.actor, "dry_run": self.dry_run, "report": _reporter(call)}
            return await action(call.db, choice, **options)

        return await call.carry_out(work())


class EventFilters(Parameters):
    id: list[str] = Field([], description="May be repeated.")
    key: str | None = None
    type: str | None = None
    where: list[str] = Field([], description="FIELD=VALUE, such as order.id=7. May be repeated.")
    since: str | None = Field(None, description=_TIME)
    until: str | None = Field(None, description=_TIME)

    def search(self) -> Search:
        return Search.parse(self.id, self.key, self.type, self.where, self.since, self.until)


class EventListing(EventFilters):
    limit: int = Field(50, ge=1, le=MAX_PAGE)
    cursor: str | None = Field(None, max_length=4000, description="The last answer's.")


class EventErasure(EventFilters):
    dry_run: bool = False
    shown: str | None = Field(
        None, max_length=100, description="A dry run's `digest`: refuse if other events match now."
    )


class KeyFilters(Parameters):
    key: str
    limit: int = Field(50, ge=1, le=MAX_KEY_EVENTS, description="How many of its latest events.")


def _reporter(call: AdminCall) -> Callable[[int, int], None]:
    def report(done: int, total: int) -> None:
        call.report({"done": done, "total": total})
        if call.cancel.is_set():
            raise FanlineError("It was interrupted. Call again for the rest.")

    return report


@router.get("/failing", response_model=Failing)
async def list_failing(call: Call, wanted: Annotated[FailingFilters, Query()]) -> Response:
    """What is retrying, parked and held, by cause, and what else is waiting."""
    return answer(await failing.failing(call.settings, call.db, wanted.consumer, wanted.limit))


@router.post("/failing/retry", response_model=Outcome)
async def retry_failing(call: Call, wanted: Annotated[FailingChange, Query()]) -> Response:
    """Runs their next try now. It spends no extra attempt, and keeps each key's order."""
    return await wanted.carry_out(call, failing.retry_now)


@router.post("/failing/give-up", response_model=Outcome)
async def give_up_failing(call: Call, wanted: Annotated[FailingChange, Query()]) -> Response:
    """Makes them dead letters, with the reason `given_up`."""
    return await wanted.carry_out(call, failing.give_up)


@router.get("/events", response_model=Page)
async def list_events(call: Call, wanted: Annotated[EventListing, Query()]) -> Response:
    """Searches for about a second. While the answer has a `cursor`, there may be more."""
    return answer(await events.find(call.db, wanted.search(), wanted.limit, wanted.cursor))


# Its filter is in the body, since a proxy logs the query.
@router.post("/events/erase", response_model=Erasure)
async def erase_events(call: Call, wanted: EventErasure) -> Response:
    """Removes the matching events' data from every table, for good. It needs a filter."""
    search = wanted.search()

    async def work() -> Erasure:
        plan = await events.plan_erasure(call.settings, call.db, search, _reporter(call))
        if wanted.shown not in (None, plan.shown.digest):
            raise FanlineError(
                "Other events or texts match now than were shown. Make a new dry run."
            )
        if wanted.dry_run:
            return plan.shown

        def report(done: int, total: int) -> None:
            """Once it has begun it goes on, even if the caller leaves."""
            call.report({"done": done, "total": total})

        return await events.erase(call.db, plan, actor=call.actor, report=report)

    return await call.carry_out(work())


@router.get("/trace/key", response_model=KeyTrace)
async def trace_events_of_key(call: Call, wanted: Annotated[KeyFilters, Query()]) -> Response:
    """What `fanline trace --key KEY --json` prints."""
    await call.archive_first()
    return answer(await trace_key(call.db, wanted.key, wanted.limit))
