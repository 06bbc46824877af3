from datetime import timedelta

from fanline.maintenance.monitoring import charts
from fanline.store import samples
from tests.support.feeds import api_client
from tests.support.waiting import eventually

SLEEP = {"do": "await asyncio.sleep(0.05)"}


async def test_the_charts_show_what_happened(shop, pipeline):
    worker = await shop.open()
    pipeline.start("scheduler")
    await worker.logged("Consuming")
    await pipeline.until("SELECT count(*) > 0 FROM fanline.samples", True)
    async with api_client(pipeline.settings) as api:

        async def highest(field):
            points = (await api.get("/retry/history?span=day")).json()["points"]
            values = [p["consumers"].get("shop", {}).get(field) for p in points]
            return max(filter(None, values), default=None)

        paused = (await api.post("/retry/consumers/shop/pause")).json()
        assert (paused["stopped"], paused["message"]) == (True, "Paused shop.")
        await pipeline.emit("order.shipped", *[SLEEP] * 9, {"do": "raise Permanent", "once": True})
        await eventually(lambda: highest("lag"))
        await api.post("/retry/consumers/shop/resume")
        await eventually(lambda: highest("failed"))
        await eventually(lambda: highest("done"))
        assert await highest("backlog") == 10 and await highest("handler_seconds") > 0.04
        assert (await api.post("/retry/dead-letters/retry?all=true")).json()["done"] == 1

        await pipeline.start("consume", "shop").logged("Consuming")
        await shop.declare("timeout=20")
        await pipeline.start("consume", "shop").logged("Consuming")
        for span in ("hour", "day"):
            marks = (await api.get(f"/retry/history?span={span}")).json()["marks"]
            kinds = [mark["kind"] for mark in marks if mark["consumer"] == "shop"]
            assert kinds == ["version", "pause", "resume", "replay", "version"]
        assert (await api.get("/retry/history?span=year")).status_code == 422


async def test_a_day_is_kept_in_bounded_rows_with_its_spikes_and_gaps(db):
    """Two days, an hour at a time, of which one had no monitor."""
    [(now,)] = await (await db.execute("SELECT now()")).fetchall()
    for hour in sorted(set(range(48)) - {40}):
        await db.execute(
            """TRUNCATE fanline.samples"""
            if hour == 41
            else "DELETE FROM fanline.samples WHERE at < (SELECT max(at) FROM fanline.day_points)"
        )
        await db.execute(
            """INSERT INTO fanline.samples
               SELECT %s + n * interval '1 s', 0, 0, jsonb_build_object('c', jsonb_build_object(
                   'backlog', 900 * (n = 120000)::int, 'retrying', 0, 'done', 7 * n, 'failed', 0,
                   'calls', n, 'seconds', n / 4.0, 'lag', 3))
               FROM generate_series(%s::int, %s::int, 20) n""",
            [now - timedelta(days=2), 3600 * hour, 3600 * hour + 3599],
        )
        await charts.fold_day(db)
    assert 340 < len(await samples.day_points(db)) <= charts.MAX_POINTS
    stored = await (await db.execute("SELECT count(*) FROM fanline.day_points")).fetchone()
    assert stored[0] <= charts.MAX_POINTS
    points = (await charts.read_charts(db, "day")).points
    plotted = [point.consumers["c"] for point in points]
    assert {(each.done, each.lag, each.handler_seconds) for each in plotted} == {(7, 3, 0.25)}
    assert (sum(each.backlog for each in plotted), sum(p.after_gap for p in points)) == (900, 1)

    await db.execute("SELECT fanline.add_mark('c', 'pause', '') FROM generate_series(1, 1100)")
    assert len((await charts.read_charts(db, "day")).marks) == 1000
