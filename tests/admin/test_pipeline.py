"""Stats, breakers, drills, pauses, traces and jobs."""

from datetime import UTC, datetime, timedelta

import msgspec

from fanline.app import load_consumers
from fanline.jobs.graph import job_graph
from fanline.maintenance.monitoring.charts import MAX_POINTS, plot_points
from fanline.store import jobs
from fanline.store.samples import ConsumerSample, Sample
from tests.support.feeds import api_client
from tests.support.waiting import eventually

DRILL = "/retry/simulate-failure?task_type=billing"


async def breaker(admin):
    [only] = (await admin.get("/retry/circuit-breakers")).json()["circuit_breakers"]
    return only["state"]


async def test_stats_add_up(billing, admin):
    assert set((await admin.get("/retry/stats")).json()["execution_stats"].values()) == {0}
    await billing.dead_letter([1, 2])
    await billing.pipeline.rows(
        """INSERT INTO fanline.outcome_counts VALUES ('billing', 'done', 5), ('billing', 'dead', 2),
               ('billing', 'retried', 1), ('billing', 'parked', 9), ('billing', 'duplicate', 9);
           UPDATE fanline.consumers SET breaker_open_until = now()"""
    )
    assert (await admin.get("/retry/stats")).json() == {
        "execution_stats": {
            "total_executed": 8,
            "successful": 5,
            "failed": 2,
            "retried": 1,
            "success_rate": 62.5,
            "failure_rate": 25.0,
            "retry_rate": 12.5,
        },
        "circuit_breaker_stats": {
            "total_circuit_breakers": 1,
            "open_circuits": 1,
            "closed_circuits": 0,
        },
        "dead_letter_stats": {"total_dead_letters": 2, "by_task_type": {"billing": 2}},
    }
    reset = (await admin.post("/retry/circuit-breakers/billing/reset")).json()
    assert (reset["was_open"], reset["state"]) == (True, "closed")
    for path in ("circuit-breakers/x%00/reset", "consumers/x/pause", "jobs/x/runs"):
        assert (await admin.post(f"/retry/{path}")).status_code == 404
    assert (await admin.get("/retry/trace?event_id=x")).status_code == 404
    refused = await admin.post(DRILL)
    assert refused.status_code == 403 and "FANLINE_ALLOW_DRILLS" in refused.text
    assert await breaker(admin) == "closed"


async def test_a_drill_ends_with_no_event_to_probe_with(billing, monkeypatch):
    monkeypatch.setenv("FANLINE_ALLOW_DRILLS", "1")
    await billing.pipeline.rows(
        """INSERT INTO fanline.consumers (name, retry_tiers_ms, breaker_open_until, breaker_error)
           VALUES ('mail', '{}', now(), 'A real outage')"""
    )
    tripped = "SELECT array_agg(name) FROM fanline.consumers WHERE breaker_open_until IS NOT NULL"
    async with api_client(billing.pipeline.settings) as admin:
        assert (await admin.post(f"{DRILL}&seconds=0.2")).json()["drill"]
        assert (await admin.post(DRILL.replace("billing", "mail"))).status_code == 409
        await billing.pipeline.until(tripped, ["mail"])


async def test_a_drill_holds_a_worker_back_and_loses_nothing(billing, db, monkeypatch):
    monkeypatch.setenv("FANLINE_ALLOW_DRILLS", "1")
    pipeline = billing.pipeline
    billing.work()
    async with api_client(pipeline.settings) as admin:

        async def lane():
            [consumer] = (await admin.get("/retry/status")).json()["consumers"]
            return consumer["queues"]["normal"]["attached"], consumer["backlog"]

        await eventually(lane, (1, 0))
        await admin.post(f"{DRILL}&seconds=300")
        await eventually(lane, (0, 0))
        first, *_ = await billing.pay(range(20))
        await eventually(lane, (0, 20))
        [standing] = (await admin.get(f"/retry/trace?event_id={first}")).json()["consumers"]
        assert (standing["state"], standing["detail"]) == ("waiting", "the breaker is open")
        await pipeline.rows("UPDATE fanline.consumers SET drill_until = now()")
        await eventually(billing.ledger, list(range(20)))
        await eventually(lambda: breaker(admin), "closed")

        [job] = job_graph(load_consumers(pipeline.settings.app).values()).values()
        await jobs.register(db, job)
        assert (await admin.post(f"/retry/jobs/{job.name}/runs")).json()["manual"]

        async def statuses():
            [listed] = (await admin.get("/retry/jobs")).json()["jobs"]
            return [run["status"] for run in listed["runs"]]

        await eventually(statuses, ["succeeded"])
    assert await pipeline.depth("posts.dlq") == 0


async def test_the_replay_of_a_failed_run_names_the_caller(billing, admin, db):
    [job] = job_graph(load_consumers(billing.pipeline.settings.app).values()).values()
    await jobs.register(db, job)
    path = f"/retry/jobs/{job.name}/runs?tick=2020-01-01"
    await admin.post(path)
    await db.execute("""
        WITH sent AS (DELETE FROM fanline.outbox RETURNING *)
        INSERT INTO fanline.dead_letters
            (consumer, event_id, event_type, reason, error, body, data_from, data_bytes)
        SELECT target, event_id, event_type, 'permanent', '', '{"data":{}}', 9, 2 FROM sent
    """)
    assert (await admin.post(path)).json()["status"] == "queued"
    actor = await billing.pipeline.value("SELECT actor FROM fanline.dead_letter_actions")
    assert actor == "api@127.0.0.1"


def test_an_hour_is_thinned_without_losing_a_spike_or_hiding_a_gap():
    start = datetime(2030, 1, 1, tzinfo=UTC)
    samples = [
        Sample(
            start + timedelta(seconds=n),
            0,
            0,
            {"c": ConsumerSample(900 * (n == 1234), 0, 7 * n, 0)},
        )
        for n in range(3600)
        if not 2000 < n < 2100
    ]
    points = msgspec.to_builtins(plot_points(samples))
    assert 300 < len(points) <= MAX_POINTS
    assert {point["consumers"]["c"]["done"] for point in points} == {7}
    assert sum(point["consumers"]["c"]["backlog"] for point in points) == 900
    assert sum(point["after_gap"] for point in points) == 1
    assert plot_points([]) == plot_points(samples[:1]) == []
