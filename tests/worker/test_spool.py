import tempfile

import pytest

from fanline.worker import spool


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(spool, "MEMORY_BYTES", 10)
    monkeypatch.setattr(spool, "_FILE_BYTES", 10)
    return spool.Spool()


def test_bodies_beyond_the_memory_wait_on_disk_and_come_back_in_any_order(small):
    bodies = [bytes([number]) * 8 for number in range(6)]
    kept = [small.put(body) for body in bodies]
    assert [isinstance(each, bytes) for each in kept] == [True] + [False] * 5
    assert [small.take(each) for each in reversed(kept)] == bodies[::-1]
    assert small.put(b"room again") == b"room again"


def test_a_directory_that_cannot_be_written_loses_no_body(small, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    kept = [small.put(body) for body in (b"12345678", b"abcdefgh")]
    assert small.is_full
    assert [small.take(each) for each in kept] == [b"12345678", b"abcdefgh"]
    assert not small.is_full
