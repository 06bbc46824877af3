"""The writer of `places` and `finished_numbers`, and the order check, with `places.sql`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain

import msgspec

from fanline.postgres.arrays import array_literal
from fanline.postgres.database import Connection
from fanline.postgres.scripts import run_script
from fanline.store.expiry import old_rows

DROP_CONSUMER = """
    WITH dropped AS (DELETE FROM fanline.finished_numbers WHERE consumer = %(name)s)
    DELETE FROM fanline.places WHERE consumer = %(name)s
"""
expire = old_rows("places", "moved_at < %(cutoff)s")

_KEYS = "ARRAY(SELECT json_array_elements_text(%(keys)s))"
_BLOCKERS = f"""
    SELECT json_build_array(generation, (
        SELECT coalesce(json_object_agg(held_key, blocker_seq), '{{}}')
        FROM fanline.blockers(%(name)s, {_KEYS}, %(below)s, %(in_hand)s)))
    FROM fanline.consumers WHERE name = %(name)s
"""
_READ_SHARED = "SELECT fanline.read_finished(%(name)s, %(worker)s, %(after)s)"
# None is worth a flush to disk: the first two are shortcuts, and a gate is looked at again in time.
_ALONE = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL synchronous_commit = off; {}; COMMIT;"
_SHARE = _ALONE.format(
    "SELECT fanline.share_finished(%(name)s, %(worker)s, %(generation)s, %(finished)s)"
)
_ADVANCE = _ALONE.format(
    f"SELECT fanline.advance_places(%(name)s, {_KEYS}, %(generations)s, %(numbers)s)"
)
_OPEN = _ALONE.format("SELECT fanline.open_keys(%(name)s, %(freed)s)")
_decode_blockers = msgspec.json.Decoder(tuple[int, dict[str, int]]).decode
_decode_shared = msgspec.json.Decoder(tuple[int, int, list[list[int]]]).decode


@dataclass
class Finished:
    """What a worker has finished since it last said so."""

    freed: set[str] = field(default_factory=set)
    """The keys, whose gates are to be looked at."""
    numbers: list[int] = field(default_factory=list)
    places: dict[str, tuple[int, int]] = field(default_factory=dict)
    """By key, a generation and a number."""


async def blockers(
    db: Connection, consumer: str, below: Mapping[str, int], in_hand: list[int]
) -> tuple[int, dict[str, int]]:
    """The consumer's generation, and by key the first unfinished number below the given one."""
    numbers = {"below": array_literal(list(below.values())), "in_hand": array_literal(in_hand)}
    [[found]] = await run_script(db, _BLOCKERS, {"name": consumer, "keys": _json(below), **numbers})
    return _decode_blockers(found)


async def read_shared(
    db: Connection, consumer: str, worker: str, after: int
) -> tuple[int, int, Iterable[int]]:
    """The generation, the next `after`, and the numbers that other workers have finished."""
    where = {"name": consumer, "worker": worker, "after": after}
    [[found]] = await run_script(db, _READ_SHARED, where)
    generation, last, batches = _decode_shared(found)
    return generation, last, chain(*batches)


async def record(
    db: Connection, consumer: str, worker: str, generation: int, news: Finished
) -> set[str]:
    """Returns the handlers that have events held behind these."""
    values = {"name": consumer, "worker": worker, "generation": generation}
    values |= {"freed": _json(news.freed), "finished": _json(news.numbers)}
    values |= {
        "keys": _json(news.places),
        "generations": array_literal([of_place for of_place, _ in news.places.values()]),
        "numbers": array_literal([number for _, number in news.places.values()]),
    }
    script = _SHARE * bool(news.numbers) + _ADVANCE * bool(news.places) + _OPEN
    *_, handlers, _ = await run_script(db, script, values)
    return {handler.decode() for handler in handlers}


def _json(items: Iterable[object]) -> str:
    return msgspec.json.encode(list(items)).decode()
