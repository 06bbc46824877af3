import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import redis

from fanline.embedded import Embedded, postgres
from fanline.embedded.install import install
from fanline.embedded.ports import free_ports, is_free
from fanline.embedded.processes import is_alive
from fanline.errors import FanlineError, UsageError

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()


@pytest.fixture
def embedded(tmp_path):
    embedded = Embedded(tmp_path / "home")
    yield embedded
    embedded.stop()


def test_looking_at_a_new_home_creates_nothing(embedded):
    embedded.stop()
    assert [(one.pid, one.port) for one in embedded.status().values()] == [(None, None)] * 3
    with pytest.raises(FanlineError, match="fanline embedded start"):
        _ = embedded.urls
    assert not embedded.exists
    assert not embedded.home.exists()


def test_homes_run_side_by_side(embedded, tmp_path):
    other = Embedded(tmp_path / "other")
    embedded.start("redis")
    try:
        other.start("redis")
        assert other.status()["redis"].pid != embedded.status()["redis"].pid
    finally:
        other.stop()
    assert [name for name, one in embedded.status().items() if one.running] == ["redis"]


def test_a_home_deleted_under_its_servers_starts_afresh(embedded):
    embedded.start("redis")
    old = psutil.Process(embedded.status()["redis"].pid)
    shutil.rmtree(embedded.home)
    embedded.start("redis")
    assert not is_alive(old)
    with redis.Redis.from_url(embedded.urls.redis) as client:
        assert client.ping()


@pytest.mark.parametrize("damage", ["", "[]", "{}", '{"postgres_port": 1', "\udcff"])
def test_damaged_state_is_named_and_does_not_prevent_a_stop(embedded, damage):
    embedded.start("redis")
    server = psutil.Process(embedded.status()["redis"].pid)
    (embedded.home / "servers.json").write_bytes(os.fsencode(damage))
    with pytest.raises(FanlineError, match=r"servers\.json is damaged"):
        embedded.start()
    embedded.stop()
    assert not is_alive(server)


def test_a_home_keeps_the_ports_and_passwords_in_its_file(embedded):
    ports = ("postgres", "amqp", "management", "distribution", "epmd", "redis")
    state = {f"{name}_port": port for name, port in zip(ports, free_ports(6), strict=True)}
    state |= {f"{name}_password": name + "1" for name in ("postgres", "rabbitmq", "redis")}
    embedded.home.mkdir()
    file = embedded.home / "servers.json"
    file.write_text(json.dumps(state | {"erlang_cookie": "c"}))
    assert embedded.urls.amqp == f"amqp://fanline:rabbitmq1@127.0.0.1:{state['amqp_port']}/%2F"
    file.write_text(json.dumps(state | {"erlang_cookie": "hidden words"}))
    with pytest.raises(FanlineError, match=r"damaged.*erlang_cookie") as refusal:
        embedded.start()
    assert "hidden" not in str(refusal.value)


def test_data_without_its_passwords_is_left_alone(embedded):
    (embedded.home / "postgres/data").mkdir(parents=True)
    with pytest.raises(FanlineError, match="holds data for postgres"):
        embedded.start()
    assert not embedded.exists


def test_bad_homes_and_names_are_explained(embedded, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FanlineError, match="Set FANLINE_HOME"):
        Embedded(tmp_path / "file").start()
    with pytest.raises(UsageError, match="FANLINE_HOME"):
        Embedded("~no-such-user/home")
    with pytest.raises(UsageError, match="postgres, rabbitmq, redis"):
        embedded.start("mysql")


def test_an_unusable_cache_is_explained(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    with pytest.raises(FanlineError, match="XDG_CACHE_HOME"):
        install("redis", ["redis-server=8"])


def test_an_install_shows_progress_and_happens_once(tmp_path, monkeypatch):
    install("redis", ["redis-server=8"])
    monkeypatch.setenv("RATTLER_CACHE_DIR", str(CACHE / "rattler/cache"))  # Nothing to download.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    lines = []
    for _ in range(2):
        assert (install("redis", ["redis-server=8"], lines.append) / "bin/redis-server").exists()
    first, *progress = lines
    assert first.startswith("Installing redis-server=8 from conda-forge, once")
    assert progress
    assert all(
        re.fullmatch(r"Installing redis: \d+ of \d+ packages \(\d+ MB\)", p) for p in progress
    )


def test_root_gets_a_remedy_where_it_cannot_become_another_user(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setattr(postgres, "IDENTITIES_FOR_ROOT", [postgres.Identity(("false",))])
    with pytest.raises(FanlineError, match="run fanline as an ordinary user"):
        postgres.identity_for(Path("/bin/sh"), tmp_path)


def test_ports_are_free_and_not_ephemeral():
    low, high = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    ports = free_ports(6)
    assert len(ports) == 6
    assert all(is_free(port) and not low <= port <= high for port in ports)


def test_importing_does_not_load_the_installer():
    program = "import sys, fanline.embedded; sys.exit('rattler' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_a_throwaway_home_goes_when_its_start_is_interrupted():
    homes = []

    class Interrupted(Embedded):
        def start(self, *names, report):
            super().start("redis")
            homes.append((self.home, psutil.Process(self.status()["redis"].pid)))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), Interrupted.throwaway():
        pass
    [(home, server)] = homes
    assert not home.exists()
    assert not is_alive(server)
