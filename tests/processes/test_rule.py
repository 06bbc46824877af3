import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanline.processes.capacity import usable_cores
from fanline.processes.rule import LOW_READINGS, AutoscaleSettings, Rule
from fanline.processes.supervisor import next_pause


def rule(floor=1):
    return Rule(AutoscaleSettings.model_construct(min_workers=floor))


def follow(workers, depths, *, floor=1, cap=8, blocked=None, every=2):
    """The number of workers after each reading."""
    followed, counts = rule(floor), []
    for turn, depth in enumerate(depths):
        why_not = blocked[turn] if blocked else ""
        workers, _ = followed.decide(workers, depth, cap, why_not, turn * every)
        counts.append(workers)
    return counts


@pytest.mark.parametrize(
    ("workers", "depth", "blocked", "floor", "cap", "expected"),
    [
        (0, 0, "", 1, 8, (1, "by depth")),
        (1, 19_999, "", 1, 8, (1, "by depth")),
        (1, 20_000, "", 1, 8, (2, "by depth")),
        (1, 55_000, "", 1, 8, (5, "by depth")),
        (1, 10_000_000, "", 1, 8, (8, "at the cap")),
        (0, 0, "", 3, 8, (3, "at the floor")),
        (0, 90_000, "", 3, 2, (3, "at the cap")),
        (2, 90_000, "paused", 1, 8, (2, "paused")),
        (0, 90_000, "breaker open", 1, 8, (1, "breaker open")),
        (4, None, "", 1, 8, (4, "depth unknown")),
        (4, 0, "", 1, 8, (4, "1 would do, if it lasts 30 s")),
    ],
)
def test_one_reading(workers, depth, blocked, floor, cap, expected):
    assert rule(floor).decide(workers, depth, cap, blocked) == expected


def test_scales_in_after_a_run_of_low_readings_to_the_most_that_it_wanted():
    assert follow(5, [0, 30_000, 0, 0, 0, 0, 0, 0], every=10) == [5, 5, 5, 3, 3, 3, 3, 1]


@pytest.mark.parametrize("interruption", [50_000, None])
def test_zeros_count_only_in_an_unbroken_run(interruption):
    assert set(follow(5, [0, 0, interruption] * 5, every=3600)) == {5}


def test_a_depth_that_wavers_around_a_step_does_not_flap():
    assert set(follow(1, [20_001, 19_999] * 100)) == {2}


@given(
    st.lists(
        st.tuples(st.none() | st.integers(0, 120_000), st.sampled_from(["", "", "shed"])),
        min_size=10,
        max_size=60,
    ),
    st.integers(1, 3),
    st.integers(3, 9),
    st.sampled_from([2, 10, 100]),
)
def test_any_history_keeps_the_promises(readings, floor, cap, every):
    depths, blocked = zip(*readings, strict=True)
    counts = follow(floor, depths, floor=floor, cap=cap, blocked=blocked, every=every)
    changed_at = 0
    for turn, (before, after) in enumerate(zip([floor, *counts], counts, strict=False)):
        assert floor <= after <= cap
        if blocked[turn] or depths[turn] is None:
            assert after <= before
        else:
            assert after >= min(depths[turn] // 10_000, cap)
        if after < before:
            assert (turn - changed_at) * every >= 30
            assert all(depth // 10_000 <= after for depth in depths[: turn + 1][-LOW_READINGS:])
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
