"""Prometheus, promtool, and a receiver for webhooks and spans. All are on loopback."""

import json
import shutil
import subprocess
import tempfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from fanline.embedded.install import install, locked
from fanline.embedded.ports import free_ports

ROOT = Path(__file__).parents[2]
RULES_FILE = ROOT / "deploy" / "prometheus" / "alerts.yml"


async def get(url, **options):
    async with httpx.AsyncClient(trust_env=False, timeout=30) as client:
        return await client.get(url, **options)


def value_of(exposition, name, **labels):
    """The sum of the samples that have these labels, or None without any."""
    values = [
        sample.value
        for family in text_string_to_metric_families(exposition)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    ]
    return sum(values) if values else None


def log_lines(process, event):
    lines = [json.loads(line) for line in process.log.splitlines() if line.startswith("{")]
    return [line for line in lines if line["event"] == event]


@contextmanager
def receiver():
    """Keeps in `bodies` what it answered with 200. Set `status` to make it fail."""

    class Request(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if server.status == 200:
                server.bodies.append(body)
            self.send_response_only(server.status)
            self.send_header("Content-Length", "0")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Request) as server:
        server.status, server.bodies = 200, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def prometheus(directory, target, token):
    """Scrapes the target every second, with fanline's rules. Yields the URL of its API."""
    job = {
        "job_name": "fanline",
        "authorization": {"credentials": token},
        "static_configs": [{"targets": [target]}],
    }
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(RULES_FILE)],
        "scrape_configs": [job],
    }
    (directory / "prometheus.yml").write_text(json.dumps(config))
    program = install("prometheus", ["prometheus>=2.34"]) / "bin" / "prometheus"
    address = f"127.0.0.1:{free_ports(1)[0]}"
    command = [program, f"--web.listen-address={address}", "--log.level=warn"]
    with subprocess.Popen(command, cwd=directory) as server:
        try:
            yield f"http://{address}/api/v1"
        finally:
            server.kill()


def promtool():
    """From PATH, or else unpacked from Debian's package: conda-forge's Prometheus lacks it."""
    if found := shutil.which("promtool"):
        return found
    cached = install("prometheus", ["prometheus>=2.34"]).with_name("promtool")
    with (
        locked(cached.with_suffix(".lock")),
        tempfile.TemporaryDirectory(dir=cached.parent) as scratch,
    ):
        if not cached.exists():
            assert shutil.which("apt-get"), "Put promtool on PATH. It comes with Prometheus."
            # With lists of its own, apt needs no root and changes nothing on the machine.
            apt = ["apt-get", "-qq", f"-oDir::State::Lists={scratch}", f"-oDir::Cache={scratch}"]
            subprocess.run([*apt, "update"], check=True)
            for package in ("promtool", "prometheus"):  # Its own package since Debian 13.
                if not subprocess.run([*apt, "download", package], cwd=scratch).returncode:
                    break
            [archive] = Path(scratch).glob("*.deb")
            subprocess.run(["dpkg-deb", "--extract", archive, scratch], check=True)
            Path(scratch, "usr/bin/promtool").replace(cached)
    return cached
