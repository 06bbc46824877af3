"""A podman of its own: its files in one directory, its networks and processes in namespaces.

The machine's network and firewall stay as they are, and no container outlives the namespaces.
"""

import asyncio
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

from fanline.errors import FanlineError
from tests.support.waiting import eventually

PACKAGES = "podman runc netavark aardvark-dns iptables iproute2 catatonit mmdebstrap"
PROGRAMS = ("podman", "runc", "iptables", "ip", "catatonit", "mmdebstrap", "unshare")
_NAMESPACES = ("--net", "--mount", "--pid", "--mount-proc", "--kill-child")
_SOCKET = Path("/run/podman.sock")
_ENGINE = """\
[containers]
default_ulimits = ["nofile=20000:20000", "nproc=4096:4096"]
[network]
network_backend = "netavark"
network_config_dir = "/run/networks"
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
lock_type = "file"
"""
_STORAGE = """\
[storage]
driver = "overlay"
graphroot = "{directory}/storage"
runroot = "/run/containers/storage"
"""


def podman(*arguments):
    finished = subprocess.run(["podman", *arguments], capture_output=True, text=True)
    if finished.returncode:
        output = (finished.stdout + finished.stderr)[-3000:]
        raise FanlineError(f"`podman {arguments[0]}` failed:\n{output}")
    return finished.stdout.strip()


def run_isolated(command):
    """Returns the exit code of a command that runs in new namespaces, with no way out."""
    return subprocess.run(["unshare", *_NAMESPACES, "catatonit", "--", *command]).returncode


def is_isolated():
    """Whether `run_isolated` started this process."""
    return os.getppid() == 1 and Path("/proc/1/comm").read_text() == "catatonit\n"


@contextmanager
def engine(directory):
    """Serves Docker's API at DOCKER_HOST. Only for a process that `run_isolated` started."""
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    for hidden in map(Path, ("/run", "/var/lib/containers")):  # No setting moves all that is there.
        hidden.mkdir(exist_ok=True)
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", hidden], check=True)
    (directory / "containers.conf").write_text(_ENGINE)
    (directory / "storage.conf").write_text(_STORAGE.format(directory=directory))
    os.environ.update(
        CONTAINERS_CONF=str(directory / "containers.conf"),
        CONTAINERS_STORAGE_CONF=str(directory / "storage.conf"),
        DISABLE_HC_SYSTEMD="true",
        DOCKER_HOST=f"unix://{_SOCKET}",
        TESTCONTAINERS_CONNECTION_MODE="docker_host",
    )
    _remove_containers()  # Those of a run that was killed.
    serve = ["podman", "system", "service", "--time=0", os.environ["DOCKER_HOST"]]
    with (
        (directory / "podman.log").open("w") as log,
        subprocess.Popen(serve, stdout=log, stderr=log) as service,
    ):
        try:
            asyncio.run(eventually(_SOCKET.exists))
            yield
        finally:
            service.terminate()
            _remove_containers()


def passes_health_check(container):
    """Runs it once. Podman leaves that to systemd's timers, which the namespace lacks."""
    check = ["podman", "healthcheck", "run", container]
    return subprocess.run(check, capture_output=True).returncode == 0


def _remove_containers():
    podman("rm", "--all", "--force", "--time=0")
    podman("volume", "prune", "--force")
