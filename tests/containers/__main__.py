"""python -m tests.containers test [PYTEST ARGUMENTS]   the tests, through testcontainers
python -m tests.containers compose                   docker-compose.yml, from end to end

Both need root on Debian. FANLINE_PODMAN_HOME holds the images; remove it to start from nothing.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from fanline.errors import FanlineError
from tests.containers import compose, podman, stand_ins
from tests.support.containers import image_variable


def fetch(directory, job):
    """All that needs the network, which the namespace lacks."""
    if os.geteuid() != 0:
        raise FanlineError("Making namespaces needs root. With Docker, run `make test-containers`.")
    if not all(map(shutil.which, podman.PROGRAMS)):
        raise FanlineError(f"Run `apt-get install --no-install-recommends {podman.PACKAGES}`.")
    stand_ins.fetch_debian(directory)
    for server in stand_ins.SERVERS:
        server.fetch()
    if job == "compose":
        compose.program()
        stand_ins.PROMETHEUS.fetch()
        stand_ins.fetch_wheels(directory)


def work(directory, job, arguments):
    with podman.engine(directory):
        for server in stand_ins.SERVERS:
            os.environ[image_variable(server.name)] = server.build(directory)
        if job == "test":
            os.environ["FANLINE_TEST_SERVERS"] = "containers"
            return subprocess.run([sys.executable, "-m", "pytest", *arguments]).returncode
        os.environ[image_variable("prometheus")] = stand_ins.PROMETHEUS.build(directory)
        os.environ["FANLINE_IMAGE"] = stand_ins.build_fanline(directory)
        compose.check()
        return 0


def main(job="", *arguments):
    if job not in ("test", "compose") or (job == "compose" and arguments):
        print(__doc__, file=sys.stderr)
        return 2
    home = os.environ.get("FANLINE_PODMAN_HOME") or user_cache_path("fanline") / "podman"
    directory = Path(home).resolve()
    if podman.is_isolated():
        return work(directory, job, arguments)
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(directory / "lock", blocking=False):
            fetch(directory, job)
            return podman.run_isolated([sys.executable, "-m", __package__, job, *arguments])
    except Timeout:
        raise FanlineError(
            f"Another run is using {directory}. Wait for it, or set FANLINE_PODMAN_HOME."
        ) from None


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    try:
        sys.exit(main(*sys.argv[1:]))
    except FanlineError as error:
        sys.exit(str(error))
