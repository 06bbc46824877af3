"""Stand-ins for the official images: a minimal Debian with a program from conda-forge in it.

Each takes the variables, volumes and command that fanline gives the official image. That is an
imitation, so they show nothing about the official images themselves.
"""

import hashlib
import io
import json
import subprocess
import tarfile
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

from fanline.embedded.install import install
from fanline.embedded.postgres import Postgres
from fanline.embedded.rabbitmq import RabbitNode
from fanline.embedded.redis import Redis
from tests.containers.podman import podman

PROJECT = Path(__file__).parents[2]
_ENTRYPOINTS = Path(__file__).parent / "entrypoints"
_SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass(frozen=True)
class StandIn:
    name: str
    specs: tuple[str, ...]
    command: tuple[str, ...]
    stop_signal: str = "SIGTERM"
    files: dict[str, str] = field(default_factory=dict)

    def fetch(self):
        return install(self.name, list(self.specs), print)

    def build(self, directory):
        """Returns the image's name, which changes with its recipe."""
        prefix, files = self.fetch(), dict(self.files)
        changes = [
            f"ENV PATH={prefix}/lib/{self.name}/sbin:{prefix}/bin:{_SYSTEM_PATH}",
            "ENV LANG=C.UTF-8",
            f"CMD {json.dumps(self.command)}",
            f"STOPSIGNAL {self.stop_signal}",
        ]
        if (entrypoint := _ENTRYPOINTS / self.name).exists():
            files["entrypoint"] = entrypoint.read_text()
            changes.append('ENTRYPOINT ["/entrypoint"]')
        recipe = hashlib.sha256(repr((files, changes)).encode()).hexdigest()[:12]
        image = f"localhost/stand-in-{self.name}:{recipe}"
        if not podman("images", "--quiet", "--filter", f"reference={image}"):
            print(f"Making {image}")
            archive = directory / "image.tar"
            _pack(archive, directory / "debian.tar", prefix, files)
            podman("import", *(f"--change={change}" for change in changes), archive, image)
            archive.unlink()
        return image


SERVERS = (
    StandIn("postgres", Postgres.specs, ("postgres",), stop_signal="SIGINT"),
    StandIn("rabbitmq", RabbitNode.specs, ("rabbitmq-server",)),
    StandIn("redis", Redis.specs, ("redis-server",)),
)
PROMETHEUS = StandIn(
    "prometheus",
    ("prometheus", "wget"),
    (
        "prometheus",
        "--config.file=/etc/prometheus/prometheus.yml",
        "--storage.tsdb.path=/prometheus",
    ),
)
PYTHON = StandIn(
    "python",
    ("python=3.13", "pip"),
    ("python",),
    files={"etc/pip.conf": "[global]\nno-index = true\nfind-links = /wheels\n"},
)


def fetch_debian(directory):
    if not (archive := directory / "debian.tar").exists():
        print("Making a minimal Debian")
        draft = directory / "draft.tar"
        subprocess.run(["mmdebstrap", "-q", "--variant=minbase", "bookworm", draft], check=True)
        draft.replace(archive)


def fetch_wheels(directory):
    """What the Dockerfile installs, since it is built without a network."""
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())
    wanted = project["project"]["dependencies"] + project["build-system"]["requires"]
    wanted += project["project"]["optional-dependencies"]["otel"]
    wheels = directory / "wheels"
    print("Fetching the Python packages of the image")
    pip = [PYTHON.fetch() / "bin/python", "-m", "pip", "wheel", "-qq", "--wheel-dir", wheels]
    subprocess.run([*pip, "--constraint", PROJECT / "constraints.txt", *wanted], check=True)


def build_fanline(directory):
    """The project's own Dockerfile, on the stand-in for Python."""
    image, base = "localhost/fanline:stand-in", PYTHON.build(directory)
    print(f"Building the Dockerfile on {base}")
    offline = ["--network=none", f"--volume={directory / 'wheels'}:/wheels:ro"]
    podman("build", *offline, f"--build-arg=PYTHON_IMAGE={base}", f"--tag={image}", PROJECT)
    return image


def _pack(archive, debian, prefix, files):
    with tarfile.open(archive, "w") as tar, tarfile.open(debian) as base:
        # The programs have their prefix written into them, and users other than root run them.
        for parent in reversed(prefix.parents[:-1]):
            entry = tar.gettarinfo(parent.resolve(), str(parent))
            entry.mode |= 0o055
            tar.addfile(entry)
        for entry in base:
            if Path("/", entry.name) not in prefix.parents:
                tar.addfile(entry, base.extractfile(entry) if entry.isreg() else None)
        tar.add(prefix)
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.mode, entry.size = 0o755, len(text.encode())
            tar.addfile(entry, io.BytesIO(text.encode()))
