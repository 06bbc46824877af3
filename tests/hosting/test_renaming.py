import pytest

from fanline.store.renaming import KEYS

SOURCE = """
    @shop.transactional("order.paid", retry=["3s"])
    def record(events, db):
        for event in events:
            db.execute("INSERT INTO effects VALUES (%s)", [event.follow_up_id("invoice")])
            if event.data and not os.path.exists("mended"):
                raise Permanent("No.") if event.data == "dead" else ValueError()
"""


@pytest.mark.slow
async def test_a_renamed_consumer_keeps_all_that_it_has_done_and_is_owed(app, pipeline):
    await app.declare(SOURCE)
    done = await app.queue_up("order.paid", *[None] * 20)
    old = app.work()
    await app.until_done(done)
    first_ids = await pipeline.rows("SELECT event_id FROM effects ORDER BY 1")
    dead, retrying = await app.queue_up("order.paid", "dead", "retry")
    await app.dead(1)
    await pipeline.cli("consumers", "pause", "shop")
    queued = await app.queue_up("order.paid", None, None)
    queued += await app.queue_up("order.paid", None, vip=True, target="shop")
    unsent = await pipeline.emit("order.paid", None, target="shop")
    (pipeline.directory / "mended").touch()

    for _ in range(2):
        await pipeline.cli("consumers", "rename", "shop", "billing")
    assert await old.exit_code() == 1 and "renamed to billing" in old.log
    assert "renamed to billing" in (await pipeline.cli("topology", "declare", code=1)).err
    late = await pipeline.emit("order.paid", None, target="shop")

    code = pipeline.directory / "app.py"
    code.write_text(code.read_text().replace('Consumer("shop")', 'Consumer("billing")'))
    await pipeline.cli("topology", "declare")
    pipeline.start("relay")
    app.work("billing")
    [listed] = (await pipeline.cli("consumers", "list", "--json")).json
    assert (listed["name"], listed["state"]) == ("billing", "paused")
    await pipeline.cli("consumers", "resume", "billing")
    await pipeline.cli("dlq", "replay", "--all")
    await app.until_done(owed := [*done, dead, retrying, *queued, *unsent, *late], "billing")
    await pipeline.cli("rewind", "billing", "--since", "1h")
    await pipeline.cli("audit")
    await pipeline.cli("topology", "check")
    assert await pipeline.value("SELECT count(*) FROM effects") == len(owed)

    await pipeline.rows("TRUNCATE effects")
    await pipeline.cli("rewind", "billing", "--since", "1h", "--reprocess", "--yes")
    await pipeline.until("SELECT count(*) FROM effects", len(owed))
    assert set(first_ids) <= set(await pipeline.rows("SELECT event_id FROM effects"))


@pytest.mark.slow
async def test_a_merge_into_a_consumer_at_work_must_be_confirmed(app, pipeline):
    await app.declare(SOURCE + '    (mail := Consumer("mail")).external("order.paid")(note)')
    app.work("mail")
    await app.until_done(await app.queue_up("order.paid", None), "mail")
    refused = await pipeline.cli("consumers", "rename", "shop", "mail", code=None)
    assert refused.code and "--yes" in refused.err
    assert await pipeline.depth("shop.worker") == 1


async def test_every_table_that_names_a_consumer_is_thought_of(db):
    query = """
        SELECT table_name FROM information_schema.columns
        WHERE table_schema = 'fanline' AND column_name = 'consumer'
    """
    begun_anew = {"subscriptions", "watermarks", "workers", "places", "finished_numbers"}
    assert {name async for (name,) in await db.execute(query)} == {*KEYS, *begun_anew}
