import pytest

from tests.support.waiting import eventually

SOURCE = """
    @shop.transactional("order.paid")
    def record(events, db):
        for event in events:
            db.execute("INSERT INTO effects VALUES ('ONE')")
"""
COUNT = "SELECT count(*) FROM effects WHERE event_id = %s"


@pytest.mark.slow
async def test_a_save_takes_effect_and_a_syntax_error_loses_nothing(app, pipeline):
    await app.declare(SOURCE)
    file = pipeline.directory / "app.py"
    good = file.read_text()
    up = pipeline.start("up", "--reload", "--port", "0")
    await up.logged("fanline is up")
    await app.until_done(await pipeline.emit("order.paid", 1))

    file.write_text("def broken(:")
    await up.logged("The app does not load")
    await pipeline.until("SELECT count(*) FROM fanline.workers WHERE consumer = 'shop'", 0)
    waiting = await pipeline.emit("order.paid", *range(10))
    added = "\nmail = Consumer('mail')\nmail.external('order.paid')(lambda event: None)"
    file.write_text(good.replace("ONE", "TWO") + added)
    await app.until_done(waiting)
    assert [await pipeline.value(COUNT, [text]) for text in ("ONE", "TWO")] == [1, 10]
    await eventually(
        lambda: pipeline.value("SELECT true FROM fanline.workers WHERE consumer = 'mail'")
    )
    assert await up.terminate() == 0
