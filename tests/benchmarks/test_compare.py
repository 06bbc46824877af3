"""The benchmark counts a right result, and no wrong one."""

import pytest

from benchmarks.compare.arena import open_arena
from benchmarks.compare.contenders import CONTENDERS
from benchmarks.compare.measured import STOLEN, Measured
from benchmarks.compare.results import Results
from benchmarks.compare.rounds import Turn, play, turns
from benchmarks.compare.run import Disqualified
from benchmarks.compare.workloads import HEADLINE, WORKLOADS, posts, services

DAMAGE = {
    "timeline rows": "UPDATE fanline.timeline_entries SET user_id = -1 WHERE user_id = 0",
    "deliveries": "UPDATE fanline.push_deliveries SET state = 'pending'",
    "totals": "UPDATE fanline.author_totals SET posts = posts + 1",
    "hours": "UPDATE fanline.author_hours SET pushes = 0",
}


@pytest.mark.compatibility
async def test_a_lost_or_doubled_effect_disqualifies(tmp_path):
    graph = tmp_path / "follows.txt"
    graph.write_text("".join(f"0 {followee}\n" for followee in range(1, 20)))
    async with (
        open_arena(None, graph) as arena,
        arena.run(CONTENDERS["fanline"], "pipeline") as run,
    ):
        assert (await posts.pipeline(run, 50)).figures["pipeline"] > 0
        for what, damage in DAMAGE.items():
            async with run.db.transaction(force_rollback=True):
                await run.db.execute(damage)
                with pytest.raises(Disqualified, match=f"{what} are wrong"):
                    await posts._verify(run)
        run.webhook.requests.append(run.webhook.requests[0])
        with pytest.raises(Disqualified, match="pushes are not"):
            await posts._verify(run)


@pytest.mark.compatibility
async def test_only_fanline_is_woken_by_the_trigger_and_a_doubled_count_disqualifies(tmp_path):
    graph = tmp_path / "follows.txt"
    graph.write_text("0 1\n")
    wakes = "SELECT tgenabled <> 'D' FROM pg_trigger WHERE tgname = 'wakes'"
    async with open_arena(None, graph) as arena:
        async with arena.run(CONTENDERS["fanline"], "end_to_end") as run:
            assert await run.value(wakes)
            assert (await services.throughput(run, 2000)).bytes_each["written to the WAL"] > 100
        async with arena.run(CONTENDERS["ceiling"], "end_to_end") as run:
            assert not await run.value(wakes)
            await run.db.execute("UPDATE counters SET total = 7 WHERE key = 7")
            with pytest.raises(Disqualified, match="counters are wrong"):
                await services.throughput(run, 2000)


def test_a_quick_run_is_the_first_round_of_a_full_one():
    full = list(turns(list(WORKLOADS), list(CONTENDERS), None))
    quick = list(turns(HEADLINE, list(CONTENDERS), 1))
    assert quick == [turn for turn in full if turn.round == 1 and turn.workload in HEADLINE]
    for turn in quick:
        workload, contender = WORKLOADS[turn.workload], CONTENDERS[turn.contender]
        assert workload.size_for(contender, quick=True) == workload.size_for(contender, quick=False)
    last = {turn.contender for turn in full if (turn.round, turn.workload) == (3, "end_to_end")}
    assert last == {"fanline", "celery", "dramatiq", "faststream", "pgqueuer", "dbos"}


def test_one_slow_round_misses_a_target_that_must_hold_in_every_round():
    results = Results()
    for own in (2, 5, 2):
        results.add("fanline", Measured({"latency_sql_p50": own}))
        for name, figure in {"celery": 6, "dramatiq": 4, "faststream": 8}.items():
            results.add(name, Measured({"latency_p50": figure}))
    assert [(each.name, each.value, each.missed) for each in results.against_targets()] == [
        ("latency_sql_p50 against dramatiq", 2, False),
        ("latency_sql_p50 in its worst round", 0.8, True),
    ]


def test_a_target_is_held_against_the_median_of_the_best_rival():
    results = Results()
    rounds = {"fanline": (5, 90, 8), "celery": (1, 2, 50), "dramatiq": (4,), "faststream": (3,)}
    for name, figures in rounds.items():
        for figure in figures:
            results.add(name, Measured({"external": figure, "latency_p50": figure}))
    verdicts = [(each.name, each.value, each.missed) for each in results.against_targets()]
    assert verdicts == [
        ("latency_p50 against celery", 0.25, True),
        ("latency_p50 in its worst round", 0.2, True),
        ("external against dramatiq", 2, True),
    ]


async def test_the_least_disturbed_run_counts_and_not_the_best():
    calm, noisy = Turn(1, "light", "celery"), Turn(1, "light", "fanline")
    runs = {calm: [(10, 0.01)], noisy: [(900, 0.2), (800, 0.5), (700, 0.02)]}

    async def measure(turn):
        figure, stolen = runs[turn].pop(0)
        return Measured({"light": figure}, {"worker": 1 - stolen, STOLEN: stolen})

    results = await play([calm, noisy], measure, repeat_seconds=60)
    assert results.medians() == {"light": {"celery": 10, "fanline": 700}}
