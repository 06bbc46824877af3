import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanline.amqp.connection import connected
from fanline.errors import UsageError
from fanline.lifecycle import in_background
from fanline.maintenance.monitoring import history, list_consumers, monitor, run_monitor
from fanline.maintenance.monitoring.shedding import (
    SheddingSettings,
    hold,
    next_level,
)
from fanline.migrations.runner import migrate
from fanline.store.shedding import current_level
from fanline.topology.layout import Layout
from tests.support.feeds import api_client
from tests.support.waiting import eventually

THRESHOLDS = (100, 500, 1000)
OWN_TIMELINE = """
    from fanline import Consumer

    timeline = Consumer("timeline")

    @timeline.transactional("order.paid")
    async def note(events, db):
        pass
"""


async def shed(db):
    return [consumer.name for consumer in await list_consumers(db) if consumer.state == "shed"]


def test_a_level_begins_at_its_threshold_and_ends_below_half_of_it():
    backlogs = [99, 100, 50, 49, 99, 1000, 500, 499, 999, 250, 249, 0]
    level, levels = 0, []
    for backlog in backlogs:
        levels.append(level := next_level(level, backlog, THRESHOLDS))
    assert levels == [0, 1, 1, 0, 0, 3, 3, 2, 2, 2, 1, 0]
    assert next_level(3, 10**9, ()) == 0


@given(st.integers(0, 3), st.integers(0, 2000))
def test_a_steady_backlog_gives_a_steady_level(level, backlog):
    settled = next_level(level, backlog, THRESHOLDS)
    assert next_level(settled, backlog, THRESHOLDS) == settled


def test_the_thresholds_are_a_setting(monkeypatch):
    assert SheddingSettings.load().shed_thresholds == (100_000, 500_000, 1_000_000)
    for written, thresholds in {"off": (), "5": (5,), "1, 2,3": (1, 2, 3)}.items():
        monkeypatch.setenv("FANLINE_SHED_THRESHOLDS", written)
        assert SheddingSettings.load().shed_thresholds == thresholds
    for wrong in ("3,2,1", "1,1", "0,1", "1,2,3,4", "many", "-1"):
        monkeypatch.setenv("FANLINE_SHED_THRESHOLDS", wrong)
        with pytest.raises(UsageError, match="FANLINE_SHED_THRESHOLDS: Give up to three"):
            SheddingSettings.load()


async def test_each_level_holds_its_consumers_and_lapses_unless_renewed(pipeline, db, monkeypatch):
    await pipeline.declare()
    for level, held in [(1, ["analytics"]), (2, ["analytics", "push"]), (1, ["analytics"])]:
        await hold(db, level, ["timeline"])
        assert (await current_level(db), await shed(db)) == (level, held)
    monkeypatch.setattr("fanline.maintenance.monitoring.shedding.HOLD_SECONDS", 0.1)
    await hold(db, 3, ["timeline"])
    await eventually(lambda: shed(db), [])
    assert await current_level(db) == 0


async def test_one_zero_ends_no_level_and_an_idle_monitor_writes_nothing(pipeline, db):
    await pipeline.declare()
    await pipeline.publish({}, {}, exchange="timeline.lanes")

    async def sample_after(seconds):
        await db.execute("UPDATE fanline.samples SET at = at - %s * interval '1 s'", [seconds])
        await monitor.monitor_once((db, broker), Layout(), (2,), monitor.DueEvents())
        return await current_level(db)

    async with connected(pipeline.settings) as broker:
        assert await sample_after(0) == 1
        await broker.call("queue_purge", "timeline.worker")
        assert [await sample_after(5), await sample_after(1), await sample_after(1)] == [1, 0, 0]
        assert [s.consumers["timeline"].backlog for s in await history(db)] == [2, 0, 0]
        await sample_after(3600)
    assert await pipeline.value("SELECT count(*) FROM fanline.samples") == 1


async def test_without_an_app_nothing_is_shed_whatever_a_consumer_is_called(pipeline, db):
    pipeline.write_app(OWN_TIMELINE)
    await db.execute("DROP SCHEMA fanline CASCADE")
    await migrate(db, pipeline.settings.app)
    await pipeline.declare()
    await pipeline.publish({}, {}, exchange="timeline.lanes")
    async with connected(pipeline.settings) as broker:
        await monitor.monitor_once((db, broker), Layout(), (2,), monitor.DueEvents())
    [sample] = await history(db)
    assert (sample.consumers["timeline"].backlog, sample.level) == (2, 0)


async def test_all_that_is_held_back_is_processed_afterwards(pipeline, db, monkeypatch):
    monkeypatch.setenv("FANLINE_SHED_THRESHOLDS", "2,4,6")
    monkeypatch.setattr("fanline.maintenance.monitoring.shedding._CALM_SECONDS", 0.1)
    monkeypatch.setattr(monitor, "_BUSY_SECONDS", 0.2)
    monkeypatch.setattr(monitor, "_IDLE_SECONDS", 0.2)
    await pipeline.declare()
    stop = asyncio.Event()
    monitors = [run_monitor(pipeline.settings, stop) for _ in range(2)]
    counted = "SELECT count(*) FROM fanline.inbox WHERE consumer = 'analytics'"

    async with api_client(pipeline.settings) as api:

        async def post(author, key):
            body = {"author_id": author, "body": "hello"}
            return await api.post("/posts", json=body, headers={"Idempotency-Key": key})

        await api.put("/users/2", json={"verified": True})
        first, *_ = [await post(1, f"k{n}") for n in range(6)]
        await pipeline.relay_once()
        async with in_background(*monitors):
            await eventually(lambda: current_level(db), 3)
            pipeline.start("consume", "analytics")

            for _ in range(8):  # Past the point at which the statement gets a cached plan.
                refused = await post(1, "late")
                assert (refused.status_code, refused.headers["Retry-After"]) == (429, "10")
            assert await pipeline.value("SELECT count(*) FROM fanline.posts") == 6
            assert (await post(1, "k0")).json() == first.json()
            assert (await post(2, "verified")).status_code == 201
            await pipeline.until("SELECT count(*) FROM fanline.workers", 1)
            assert await shed(db) == ["analytics", "push"]
            assert await pipeline.value(counted) == 0

            pipeline.start("consume", "timeline")
            await eventually(lambda: current_level(db), 0)
            assert (await post(1, "late")).status_code == 201
        await pipeline.relay_once()
        await pipeline.until(counted, 8)
        assert (await api.get("/analytics/summary")).json()["posts"] == 8
        assert await shed(db) == []
