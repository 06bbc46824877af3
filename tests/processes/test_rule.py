import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanline.processes.capacity import usable_cores
from fanline.processes.rule import LOW_READINGS, Limits, Reading, decide
from fanline.processes.supervisor import next_pause

LIMITS = Limits(cap=8)


def follow(workers, readings, limits=LIMITS, every=2):
    """The number of workers after each reading."""
    lull, counts = None, []
    for turn, reading in enumerate(readings):
        decision = decide(workers, reading, limits, lull, turn * every)
        workers, lull = decision.workers, decision.lull
        counts.append(workers)
    return counts


@pytest.mark.parametrize(
    ("workers", "reading", "limits", "expected", "reason"),
    [
        (0, Reading(0), LIMITS, 1, "by depth"),
        (1, Reading(19_999), LIMITS, 1, "by depth"),
        (1, Reading(20_000), LIMITS, 2, "by depth"),
        (1, Reading(55_000), LIMITS, 5, "by depth"),
        (1, Reading(10_000_000), LIMITS, 8, "at the cap"),
        (0, Reading(0), Limits(floor=3, cap=8), 3, "at the floor"),
        (0, Reading(90_000), Limits(floor=3, cap=2), 3, "at the cap"),
        (2, Reading(90_000, held="paused"), LIMITS, 2, "paused"),
        (0, Reading(90_000, held="breaker open"), LIMITS, 1, "breaker open"),
        (4, Reading(None), LIMITS, 4, "depth unknown"),
        (4, Reading(90_000, retired=True), LIMITS, 0, "retired"),
        (4, Reading(0), LIMITS, 4, "1 would do, if it lasts 30 s"),
    ],
)
def test_one_reading(workers, reading, limits, expected, reason):
    decision = decide(workers, reading, limits)
    assert (decision.workers, decision.reason) == (expected, reason)


def test_scales_in_after_a_whole_lull_to_the_most_that_it_wanted():
    readings = [Reading(depth) for depth in (0, 30_000, 0, 0, 0, 0, 0, 0)]
    assert follow(5, readings, every=10) == [5, 5, 5, 3, 3, 3, 3, 1]


@pytest.mark.parametrize("interruption", [Reading(50_000), Reading(None)])
def test_zeros_count_only_in_an_unbroken_run(interruption):
    readings = [Reading(0), Reading(0), interruption] * 5
    assert set(follow(5, readings, every=3600)) == {5}


def test_a_depth_that_wavers_around_a_step_does_not_flap():
    assert set(follow(1, [Reading(20_001), Reading(19_999)] * 100)) == {2}


@given(
    st.lists(
        st.builds(Reading, st.none() | st.integers(0, 120_000), st.sampled_from(["", "", "shed"])),
        min_size=10,
        max_size=60,
    ),
    st.builds(Limits, floor=st.integers(1, 3), cap=st.integers(3, 9)),
    st.sampled_from([2, 10, 100]),
)
def test_any_history_keeps_the_promises(readings, limits, every):
    counts = follow(limits.floor, readings, limits, every)
    changed_at = 0
    for turn, (before, after) in enumerate(zip([limits.floor, *counts], counts, strict=False)):
        reading = readings[turn]
        assert limits.floor <= after <= limits.cap
        if reading.held or reading.depth is None:
            assert after <= before
        else:
            assert after >= min(reading.depth // 10_000, limits.cap)
        if after < before:
            assert (turn - changed_at) * every >= limits.scale_in_after
            assert all(r.depth // 10_000 <= after for r in readings[: turn + 1][-LOW_READINGS:])
        if after != before:
            changed_at = turn


def test_restarts_back_off_until_a_run_lasts():
    pauses = [0]
    for lived in (1, 1, 1, 1, 1, 1, 1, 1, 60):
        pauses.append(next_pause(pauses[-1], lived))
    assert pauses[1:] == [0.5, 1, 2, 4, 8, 16, 30, 30, 0.5]


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {}, 16),
        ("0::/", {"cpu.max": "max 100000\n"}, 16),
        ("0::/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", {"cpu.max": "6400000 100000\n"}, 16),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000\n", "a/cpu.max": "10000 100000\n"}, 1),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/docker/1",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400\n", "cpu,cpuacct/cpu.cfs_period_us": "100\n"},
            4,
        ),
    ],
)
def test_cores_respect_affinity_and_quota(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (tree | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores
