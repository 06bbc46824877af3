"""Shows the handlers' limits, and changes them while the workers run."""

from dataclasses import dataclass

from fanline.errors import FanlineError, UsageError
from fanline.limits import MAX_RUNNING, Rate, gate_value
from fanline.maintenance.monitoring import holds
from fanline.maintenance.monitoring.consumers import ConsumerState, find_consumer, list_consumers
from fanline.postgres.database import Connection
from fanline.store import limit_overrides
from fanline.store.limit_overrides import Declared, Override
from fanline.text import one_line


@dataclass(frozen=True)
class HandlerLimits(Declared):
    consumer: str
    overrides: list[Override]
    lines: list[holds.Line]


async def list_limits(db: Connection, name: str | None, most_lines: int) -> list[HandlerLimits]:
    return [
        HandlerLimits(
            **vars(declared),
            consumer=consumer.name,
            overrides=await limit_overrides.of_handler(db, consumer.name, declared.event_types),
            lines=await holds.lines(db, consumer.name, declared.event_types[0], most_lines),
        )
        for consumer in ([await find_consumer(db, name)] if name else await list_consumers(db))
        for declared in await _with_leftovers(db, consumer)
    ]


async def set_limit(
    db: Connection,
    name: str,
    handler: str,
    per: str | None,
    rate: str | None,
    max_running: int | None,
    by: str,
) -> None:
    if rate is None and max_running is None:
        raise UsageError("Give --rate, --max-running, or both.")
    if max_running is not None and not 0 <= max_running <= MAX_RUNNING:
        raise UsageError(f"--max-running is out of range. Use 0 to {MAX_RUNNING}.")
    parsed = None if rate is None else Rate.parse(rate)
    found = _named((await find_consumer(db, name)).limits, name, handler)
    if per is not None and not found.has_per:
        raise UsageError(f"--per takes a value of per=, which {handler} lacks. Leave it out.")
    gates = _gates(name, found, per)
    await limit_overrides.change(db, gates, parsed, max_running, one_line(by, 100))


async def reset_limit(db: Connection, name: str, handler: str, per: str | None) -> int:
    """Returns how many overrides and pauses it ended. Without `per`, all of the handler's."""
    found = _named(await _with_leftovers(db, await find_consumer(db, name)), name, handler)
    return await limit_overrides.reset(db, _gates(name, found, per))


async def _with_leftovers(db: Connection, consumer: ConsumerState) -> list[Declared]:
    """An override outlasts its handler's limits, and counts again if they come back."""
    limited = {event_type for each in consumer.limits for event_type in each.event_types}
    left = [
        each for each in await limit_overrides.handlers(db, consumer.name) if each not in limited
    ]
    return consumer.limits + [Declared(each, [each], None, None, False) for each in left]


def _named(limits: list[Declared], name: str, handler: str) -> Declared:
    found = [each for each in limits if handler in each.event_types] or [
        each for each in limits if handler == each.handler
    ]
    if len(found) == 1:
        return found[0]
    known = ", ".join(f"{each.handler} ({each.event_types[0]})" for each in limits)
    remedy = (
        f"Name one of these, or its event type: {known}."
        if limits
        else "It has none: give the handler rate=, max_running= or per= in its code."
    )
    raise FanlineError(
        f"{one_line(handler, 80)!r} does not name one handler of {name} that has a limit. {remedy}"
    )


def _gates(name: str, limit: Declared, per: str | None) -> dict[str, object]:
    if per == "":
        raise UsageError("--per is empty. Give it a value of per=, or leave it out for all.")
    types = limit.event_types
    return {"name": name, "handler": types[0], "types": types, "value": gate_value(per or "")}
