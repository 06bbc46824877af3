import subprocess
import sys
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fanline import Consumer, JobRun, Permanent
from fanline.errors import UsageError
from fanline.jobs.schedule import Schedule


def ticks(expression, start, count):
    schedule, tick, found = Schedule.parse(expression, "Europe/Berlin"), utc(start), []
    for _ in range(count):
        found.append(f"{(tick := schedule.after(tick)):%d %H:%M}")
    return found


def utc(text):
    return datetime.fromisoformat(text + "Z")


# Berlin's clocks change at 01:00 UTC: from 02:00 to 03:00 on 31 March, and back on 27 October.
@pytest.mark.parametrize("expression", ["30 2 * * *", "0 30 2 * * *"])
def test_a_fixed_time_runs_once_on_the_days_that_clocks_change(expression):
    assert ticks(expression, "2030-03-30T00:00", 3) == ["30 01:30", "31 01:00", "01 00:30"]
    assert ticks(expression, "2030-10-26T00:00", 3) == ["26 00:30", "27 00:30", "28 01:30"]
    assert ticks(expression, "2030-10-27T01:10", 1) == ["28 01:30"]


def test_a_wildcard_follows_elapsed_time_when_clocks_change():
    assert ticks("30 * * * *", "2030-03-31T00:00", 3) == ["31 00:30", "31 01:30", "31 02:30"]
    assert ticks("30 * * * *", "2030-10-27T00:00", 3) == ["27 00:30", "27 01:30", "27 02:30"]


@settings(max_examples=60)
@given(
    st.sampled_from(["*/20 * * * *", "30 2 * * *", "0,30 2,3 * * *", "5,50 59 * * * *", "@daily"]),
    st.sampled_from(["2030-03-30T20:00", "2030-10-26T20:00"]),
    st.floats(0, 40 * 3600),
)
def test_the_latest_tick_is_the_one_that_counting_finds(expression, start, seconds):
    schedule = Schedule.parse(expression, "Europe/Berlin")
    first = counted = schedule.after(utc(start))
    until = first + timedelta(seconds=seconds)
    while (following := schedule.after(counted)) <= until:
        counted = following
    assert schedule.latest(first, until) == counted


@pytest.mark.parametrize(
    "expression", ["", "* * *", "61 * * * *", "0 0 30 2 *", "0 0 L-3 * *", "1," * 999, None, print]
)
def test_a_bad_expression_fails_at_import(expression):
    with pytest.raises(UsageError, match="no cron expression"):
        Consumer("reports").cron(expression)


@pytest.mark.parametrize("tz", ["Mars/Olympus", "Europe", "", "../etc", None])
def test_a_bad_zone_fails_at_import(tz):
    with pytest.raises(UsageError, match="no time zone"):
        Consumer("reports").cron("@daily", tz=tz)


async def external(run): ...
async def transactional(run, db): ...
async def no_parameters(): ...
async def generator(run):
    yield


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (no_parameters, {}, "wrong form"),
        (generator, {}, "wrong form"),
        (external, {"name": "a b"}, "cannot name a job"),
        (partial(external), {}, "cannot name a job"),
        (external, {"after": [7]}, "List job functions or names"),
        (external, {"timeout": "21m"}, "out of range"),
        (external, {"name": "transactional"}, "two jobs named"),
    ],
)
def test_a_bad_job_fails_at_import(function, options, message):
    reports = Consumer("reports")
    reports.cron("@daily")(transactional)
    with pytest.raises(UsageError, match=message):
        reports.cron("@daily", **options)(function)


def test_the_signature_picks_the_kind_and_neither_asks_for_broadcasts():
    reports = Consumer("reports")
    for function in (external, transactional):
        assert reports.cron("@daily")(function) is function
    kinds = {name: (h.transactional, h.broadcast) for name, h in reports.handlers.items()}
    assert kinds == {
        "fanline.job.external": (False, False),
        "fanline.job.transactional": (True, False),
    }


async def test_a_checkpoint_is_bounded_json():
    run = JobRun("report", datetime.now(UTC))
    await run.save((1, 2))
    assert run.checkpoint == [1, 2]
    for bad in (object(), "x" * 70_000):
        with pytest.raises(Permanent, match="checkpoint"):
            run.continue_with(bad)
    assert not run.continues


def test_a_plain_job_that_a_test_calls_saves_without_await():
    run = JobRun("report", datetime.now(UTC))
    run.save({"page": 2})
    assert run.checkpoint == {"page": 2}


def test_importing_fanline_loads_no_scheduling():
    check = "import fanline, sys; sys.exit('cronsim' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
