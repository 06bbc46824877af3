"""The writer of `places`, and the order check that reads it. Both are in `places.sql`."""

from collections.abc import Iterable, Mapping

import msgspec

from fanline.postgres.arrays import array_literal
from fanline.postgres.database import Connection
from fanline.postgres.scripts import run_script
from fanline.store.expiry import old_rows

DROP_CONSUMER = "DELETE FROM fanline.places WHERE consumer = %(name)s"
expire = old_rows("places", "moved_at < %(cutoff)s")

_KEYS = "ARRAY(SELECT json_array_elements_text(%(keys)s))"
_BLOCKERS = f"""
    SELECT json_build_array(generation, (
        SELECT coalesce(json_object_agg(held_key, blocker_seq), '{{}}')
        FROM fanline.blockers(%(name)s, {_KEYS}, %(below)s, %(in_hand)s)))
    FROM fanline.consumers WHERE name = %(name)s
"""
# Neither is worth a flush to disk: a place is a shortcut, and a gate is looked at again in time.
_ADVANCE = f"""
    BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL synchronous_commit = off;
    SELECT fanline.advance_places(%(name)s, {_KEYS}, %(generations)s, %(numbers)s);
    SELECT fanline.open_keys(%(name)s, ARRAY(SELECT json_array_elements_text(%(freed)s))); COMMIT
"""
_decode_blockers = msgspec.json.Decoder(tuple[int, dict[str, int]]).decode


async def blockers(
    db: Connection, consumer: str, below: Mapping[str, int], in_hand: list[int]
) -> tuple[int, dict[str, int]]:
    """The consumer's generation, and by key the first unfinished number below the given one."""
    numbers = {"below": array_literal(list(below.values())), "in_hand": array_literal(in_hand)}
    [[found]] = await run_script(db, _BLOCKERS, {"name": consumer, "keys": _json(below), **numbers})
    return _decode_blockers(found)


async def advance(
    db: Connection, consumer: str, to: Mapping[str, tuple[int, int]], freed: Iterable[str]
) -> set[str]:
    """Moves each key to a generation and a number, and opens the gates of the `freed` keys.

    Returns the handlers of those gates.
    """
    values = {
        "generations": array_literal([generation for generation, _ in to.values()]),
        "numbers": array_literal([number for _, number in to.values()]),
    }
    *_, handlers, _ = await run_script(
        db, _ADVANCE, {"name": consumer, "keys": _json(to), "freed": _json(freed), **values}
    )
    return {handler.decode() for handler in handlers}


def _json(texts: Iterable[str]) -> str:
    return msgspec.json.encode(list(texts)).decode()
