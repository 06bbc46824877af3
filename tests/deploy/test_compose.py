"""docker-compose.yml as Docker Compose reads it. `python -m tests.containers compose` runs it."""

import json
import re
import subprocess

import pytest
import yaml

from fanline.settings import Settings
from tests.containers import compose
from tests.containers.stand_ins import PROJECT
from tests.deploy.commands import PROCESSES, longest_batch_seconds, parse
from tests.support.containers import IMAGES, image_variable

SECRETS = re.findall(r"(?m)^(\w+)=$", (PROJECT / ".env.example").read_text())


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("compose")
    compose.copy_project(directory)
    return directory


def read(project, **environment):
    command = [compose.program(), "--profile=monitoring", "config", "--format=json"]
    return subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def services(project):
    result = read(project)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


@pytest.mark.parametrize("secret", SECRETS)
def test_a_missing_secret_is_named_and_has_no_default(project, secret):
    result = read(project, **{secret: ""})
    assert result.returncode == 1
    assert f"{secret} is missing a value: Set it in .env" in result.stderr


def test_the_example_holds_no_value():
    assert SECRETS
    assert not re.search(r"(?m)^\w+=.", (PROJECT / ".env.example").read_text())


def test_every_port_is_on_loopback(services):
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}


def test_all_that_lasts_has_a_health_check_and_restarts(services):
    lasting = {name for name, s in services.items() if "healthcheck" in s and "restart" in s}
    assert services.keys() - lasting == {"migrate", "declare"}
    assert parse(services["migrate"]["command"])[0] == "migrate"
    assert parse(services["declare"]["command"])[0] == "topology declare"


def test_every_process_has_a_real_command_and_valid_settings(services):
    assert sorted(PROCESSES) == compose.PROCESSES
    for name, expected in PROCESSES.items():
        service = services[name]
        command, options = parse(service["command"])
        assert (command, options.get("name", name)) == (expected, name)
        given = {k.removeprefix("FANLINE_").lower(): v for k, v in service["environment"].items()}
        assert Settings(**given).admin_token
        assert service["depends_on"]["declare"]["condition"] == "service_completed_successfully"
        minutes, seconds = re.fullmatch(r"(\d+)m(\d+)s", service["stop_grace_period"]).groups()
        assert int(minutes) * 60 + int(seconds) > longest_batch_seconds()


def test_prometheus_looks_for_every_process_on_its_port(services):
    (job,) = yaml.safe_load((PROJECT / "deploy/prometheus/prometheus.yml").read_text())[
        "scrape_configs"
    ]
    scraped = {name: found["port"] for found in job["dns_sd_configs"] for name in found["names"]}
    assert scraped == {
        name: parse(services[name]["command"])[1].get("port")
        or int(services[name]["environment"]["FANLINE_METRICS_PORT"])
        for name in PROCESSES
    }


def test_the_images_are_those_of_the_container_tests(project, services):
    assert {name: services[name]["image"] for name in IMAGES} == IMAGES
    mirrored = read(project, **{image_variable(name): f"mirror/{name}" for name in IMAGES})
    for name in IMAGES:
        assert json.loads(mirrored.stdout)["services"][name]["image"] == f"mirror/{name}"


def test_the_build_sees_every_package_and_no_secret():
    linked = {each.name for each in (PROJECT / "src/fanline").iterdir() if each.is_symlink()}
    rules = re.findall(r"(?m)^[^#\n].*", (PROJECT / ".dockerignore").read_text())
    admitted = {rule[1:] for rule in rules if rule.startswith("!")}
    assert rules[0] == "*"
    assert admitted == {
        *linked,
        "src",
        "pyproject.toml",
        "constraints.txt",
        "README.md",
        "LICENSE",
        "docs/how-to/runbook.md",  # The console shows it.
    }
