import json
import os
import subprocess
import sys

import pytest

from tests.containers import compose
from tests.deploy.commands import parse
from tests.examples.test_examples import EXAMPLES

EXAMPLE = EXAMPLES / "shop_and_billing"


@pytest.mark.slow
def test_one_command_takes_an_order_there_and_its_invoice_back():
    environment = {k: v for k, v in os.environ.items() if not k.startswith("FANLINE_")}
    command = [sys.executable, EXAMPLE / "run.py", "--once"]
    out = subprocess.check_output(command, env=environment, text=True, timeout=200)
    assert "Order 1 has invoice 1." in out


def test_its_compose_file_gives_each_service_a_database_and_a_name():
    command = [compose.program(), "config", "--format=json"]
    read = subprocess.check_output(command, cwd=EXAMPLE, env={"PASSWORD": "secret"})
    services = json.loads(read)["services"]
    for name in ("shop", "billing"):
        settings = services[name]["environment"]
        assert parse(services[name]["command"])[0] == "up"
        assert settings["FANLINE_NAMESPACE"] == name
        assert (EXAMPLE / settings["FANLINE_APP"]).is_file()
        assert f"@{name}-db/" in settings["FANLINE_DATABASE_URL"] and f"{name}-db" in services
        assert {port["host_ip"] for port in services[name]["ports"]} == {"127.0.0.1"}
