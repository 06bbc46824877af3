"""What is shown of letters is true, and is in the user's terms."""

import asyncio
import json

import pytest

from fanline import Permanent
from fanline import dead_letters as dlq
from fanline.dead_letters import Selection
from fanline.errors import FanlineError
from fanline.lifecycle import repeat
from fanline.retry_state import Death
from tests.dead_letters.archive import ANY, death, envelope


async def test_a_groups_label_is_true_of_all_its_letters(archive, db):
    async def die(errors, place, event_type="order.paid", **how):
        for error in errors:
            body = envelope(f"{error}{event_type}", event_type=event_type)
            await archive.arrive(body, headers=death(error=error, place=place, **how))

    await die([f"order {n} of u{n}@example.com has no price." for n in range(6)], "one")
    await die([f"the coupon '{name}' is spent" for name in "abcde"], "one")
    await die([f"no such user {'x' * n}" for n in range(1, 22)], "names")
    await die(["'price'"], "key")
    await die(["'price'"], "key", "order.sent")
    await die(["'unit'"], "key")
    for event_type in ("a", "b"):
        await die(["no `id`"], "typed", event_type, reason="invalid_data")

    groups = await dlq.groups(db, Selection())

    assert [(x.count, x.error, x.event_type) for x in groups] == [
        (21, "no such user …", "order.paid"),
        (6, "order … of … has no price.", "order.paid"),
        (5, "the coupon … is spent", "order.paid"),
        (2, "'price'", None),
        (1, "no `id`", "b"),
        (1, "no `id`", "a"),
        (1, "'unit'", "order.paid"),
    ]
    for group in groups:
        assert await dlq.count(db, Selection(group=group.group)) == group.count


async def test_undoing_an_edit_takes_back_a_mistyped_id(archive, db):
    await archive.arrive(b"junk")
    await archive.complete("finished")
    with pytest.raises(FanlineError, match="has finished"):
        await dlq.edit(db, 1, envelope("finished"), actor="ada")
    await dlq.edit(db, 1, envelope("wrnog", event_type="odrer"), actor="ada")

    await dlq.restore(db, 1, actor="ada")

    [letter] = await archive.all()
    assert (letter.event_id, letter.event_type, letter.original_body_bytes) == (None, None, None)
    assert letter.flaw
    await dlq.edit(db, 1, envelope("right"), actor="ada")
    assert await archive.states() == {"right": "open"}
    assert await archive.rows("SELECT * FROM fanline.withdrawn") == []


async def test_another_services_letter_goes_by_its_plain_names(archive, db):
    theirs = envelope("7 from billing", 1, "order.paid from billing")
    task = envelope("t", {"task": "shop.tasks.mail", "args": []}, "django.task")
    await archive.arrive(theirs, "7", "7 from me", task)

    assert [x.task for x in await dlq.page(db, ANY)] == ["shop.tasks.mail", None, None, None]
    found = await dlq.page(db, Selection(event_ids=("7",), event_type="order.paid"))
    assert [(x.event_id, x.event_type, x.source) for x in found] == [
        ("7", "order.paid", None),
        ("7", "order.paid", "billing"),
    ]
    billing = Selection(source="billing")
    [group] = await dlq.groups(db, billing)
    row = json.loads(b"".join([piece async for piece in dlq.export(db, billing, actor="ada")]))
    assert (group.event_type, group.source) == (row["event_type"], row["source"])
    assert (row["event_id"], row["event_type"], row["source"]) == ("7", "order.paid", "billing")

    await dlq.patch(db, billing, b'[{"op": "replace", "path": "/data", "value": 2}]', actor="ada")
    await dlq.edit(db, 1, envelope("7", 3), actor="ada")
    assert json.loads((await archive.all())[0].head) == json.loads(theirs) | {"data": 3}


async def test_a_traceback_starts_in_the_users_code():
    async def handler():
        try:
            json.loads("{")
        except ValueError as error:
            raise Permanent("no JSON") from error

    with pytest.raises(Permanent) as caught:
        await asyncio.wait_for(repeat(handler, 1), 30)
    error = caught.value.with_traceback(caught.tb.tb_next)

    died = Death.of("shop", "permanent", error)

    cause, _, own = died.traceback.partition("direct cause")
    frames = [line for line in own.splitlines() if line.startswith("  File")]
    assert len(frames) == 1 and frames[0].endswith("in handler")
    assert "decoder.py" in cause and died.place.endswith("in handler")
