"""The command as it is installed. `.ci/package` tries the wheel and the repository."""

import os
import pkgutil
import subprocess
import sys
import tomllib
from importlib.metadata import metadata
from pathlib import Path

import pytest

from fanline.cli import commands
from tests.support.command_line import loaded_commands

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
SCRIPTS = Path(sys.executable).parent
HEAVY = {
    *("fastapi", "starlette", "uvicorn", "aiohttp", "httpx"),
    *("pika", "aio_pika", "redis", "psycopg", "pydantic"),
    *("django", "sqlalchemy"),
}


def run(*command, **environment):
    path = {"PATH": f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.run(
        command, env=os.environ | path | environment, capture_output=True, text=True, check=True
    )


def test_the_version_and_the_licence():
    assert run("fanline", "--version").stdout == f"fanline {PROJECT['version']}\n"
    assert metadata("fanline")["License-Expression"] == "MIT"
    assert metadata("fanline").get_all("License-File") == ["LICENSE"]


@pytest.mark.parametrize(
    ("command", "allowed"),
    [
        (["python", "-P", "-c", "import fanline"], set()),
        (["python", "-P", "-c", "from fanline import *"], set()),
        (["fanline", "--help"], set()),
    ],
)
def test_no_framework_or_client_is_loaded(command, allowed):
    profile = run(*command, PYTHONPROFILEIMPORTTIME="1").stderr
    loaded = {line.rpartition("|")[2].strip().partition(".")[0] for line in profile.splitlines()}
    assert "fanline" in loaded
    assert loaded & HEAVY <= allowed


def test_every_command_has_its_place_in_the_help():
    listed = loaded_commands().commands
    assert {module.name for module in pkgutil.iter_modules(commands.__path__)} < set(listed)
    assert all(command.rich_help_panel and command.help for command in listed.values())
    assert list(listed)[:2] == ["demo", "up"]


def test_bash_completes_commands_and_options():
    script = """
        eval "$(fanline --show-completion)"
        function=$(complete -p fanline | awk '{ print $(NF - 1) }')
        for line in "fanline mig" "fanline dlq rep" "fanline migrate --s"; do
            COMP_WORDS=($line) COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
            $function fanline
            echo "${COMPREPLY[@]}"
        done
    """
    assert run("bash", "-c", script).stdout.splitlines() == ["migrate", "replay", "--sql"]
