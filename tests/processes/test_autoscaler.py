import psutil
import pytest

from fanline.app import load_consumers
from fanline.maintenance.monitoring.depths import both_servers
from fanline.processes.autoscaler import Autoscaler
from fanline.processes.capacity import SERVICE_CONNECTIONS, connections_of
from fanline.processes.rule import AutoscaleSettings
from tests.support.waiting import eventually

GATED = """
    import asyncio
    from pathlib import Path

    from fanline import Consumer

    jobs = Consumer("jobs")

    @jobs.transactional("job", batch_size=5)
    async def work(events, db):
        while not Path("go").exists():
            await asyncio.sleep(0.05)
        await db.execute("INSERT INTO done SELECT unnest(%s::int[])", [[e.data for e in events]])
"""
WORKERS = "SELECT count(*) FROM fanline.workers WHERE consumer = 'jobs'"


async def fill(pipeline, events, event_type="job"):
    await pipeline.declare()
    await pipeline.emit(event_type, *range(events))
    await pipeline.relay_once()


@pytest.fixture
def plan(pipeline, monkeypatch):
    monkeypatch.setenv("FANLINE_EVENTS_PER_WORKER", "10")
    monkeypatch.setenv("FANLINE_MAX_WORKERS", "6")

    async def plan():
        autoscaler = Autoscaler(pipeline.settings, load_consumers(pipeline.settings.app))
        async with both_servers(pipeline.settings) as servers:
            return {s.consumer: (s.workers, s.reason) for s in await autoscaler.plan(servers)}

    return plan


async def test_scales_out_and_in_with_nothing_lost_and_drops_a_retired_consumer(pipeline):
    pipeline.write_app(GATED)
    await pipeline.rows("CREATE TABLE done (job int)")
    await pipeline.declare()
    autoscale = pipeline.start(
        "autoscale",
        FANLINE_EVENTS_PER_WORKER="100",
        FANLINE_MAX_WORKERS="2",
        FANLINE_SCALE_IN_AFTER="1s",
    )
    await pipeline.until(WORKERS, 1)
    await fill(pipeline, 500)
    await pipeline.until(WORKERS, 2)

    (pipeline.directory / "go").touch()
    await pipeline.until(WORKERS, 1)  # Only a worker that stops in good order removes its row.
    await pipeline.until("SELECT count(DISTINCT job) FROM done", 500)
    assert await pipeline.value("SELECT count(*) FROM done") == 500
    assert autoscale.log.count('"Scaling"') == 3
    assert "restarted" not in autoscale.log

    await pipeline.rows("UPDATE fanline.consumers SET retired_at = now()")
    await autoscale.logged('"reason": "retired"')
    await eventually(psutil.Process(autoscale.pid).children, [])
    assert await autoscale.terminate() == 0


async def test_dry_run_prints_and_starts_nothing(pipeline):
    pipeline.write_app(GATED)
    await fill(pipeline, 35)
    printed = await pipeline.cli(
        "autoscale", "--dry-run", "--json", FANLINE_EVENTS_PER_WORKER="10", FANLINE_MAX_WORKERS="4"
    )
    assert printed.json == [
        {
            "consumer": "jobs",
            "depth": 35,
            "running": 0,
            "workers": 3,
            "cap": 4,
            "reason": "by depth",
        }
    ]
    assert await pipeline.value(WORKERS) == 0


async def test_adds_none_while_held(pipeline, plan):
    pipeline.write_app(GATED)
    assert await plan() == {"jobs": (1, "depth unknown")}
    await fill(pipeline, 50)
    for change, expected in [
        ("shed_until = now() - interval '1 s'", (5, "by depth")),
        ("shed_until = now() + interval '1 h'", (1, "shed")),
        ("breaker_open_until = now() - interval '1 s'", (1, "breaker open")),
        ("paused_at = now()", (1, "paused")),
        ("retired_at = now()", (0, "retired")),
    ]:
        await pipeline.rows(f"UPDATE fanline.consumers SET {change}")
        assert await plan() == {"jobs": expected}


async def test_scarce_connections_go_to_the_most_important_consumer(pipeline, plan):
    pipeline.configure(app=("analytics", "timeline"))
    await fill(pipeline, 100, "post.created")
    cost = {name: connections_of(c) for name, c in load_consumers(pipeline.settings.app).items()}
    limit = SERVICE_CONNECTIONS + 3 * cost["timeline"] + cost["analytics"]
    name = await pipeline.value("SELECT current_database()")
    await pipeline.rows(f"ALTER DATABASE {name} CONNECTION LIMIT {limit}")
    assert await plan() == {"timeline": (3, "at the cap"), "analytics": (1, "at the cap")}

    await pipeline.rows(
        "INSERT INTO fanline.workers (id, consumer, host, pid, in_flight) "
        "VALUES ('w', 'analytics', 'elsewhere', 1, 0), ('x', 'analytics', 'far', 1, 0)"
    )
    assert (await plan())["timeline"] == (2, "at the cap")


def test_a_floor_above_the_cap_is_refused(monkeypatch):
    monkeypatch.setenv("FANLINE_MIN_WORKERS", "3")
    monkeypatch.setenv("FANLINE_MAX_WORKERS", "2")
    with pytest.raises(ValueError, match="FANLINE_MIN_WORKERS is above FANLINE_MAX_WORKERS"):
        AutoscaleSettings.load()
