import re
import shlex
import subprocess

import pytest
import yaml

from fanline.durations import to_seconds
from fanline.maintenance.alerts import rules
from fanline.maintenance.monitoring.status import GROWTH_SECONDS
from tests.deploy.commands import parse
from tests.support.observing import ROOT, RULES_FILE, promtool

ALERTS = {r["alert"]: r for r in yaml.safe_load(RULES_FILE.read_text())["groups"][0]["rules"]}
RUNBOOK = (ROOT / "docs/how-to/runbook.md").read_text()


@pytest.mark.compatibility
def test_promtool_finds_each_alert_quiet_then_firing_then_resolved():
    cases = RULES_FILE.with_name("alerts.test.yml")
    assert [case["name"] for case in yaml.safe_load(cases.read_text())["tests"]] == list(ALERTS)
    tested = subprocess.run([promtool(), "test", "rules", cases], capture_output=True, text=True)
    assert tested.returncode == 0, tested.stdout + tested.stderr


def test_the_webhook_has_the_same_rules():
    assert set(ALERTS) - set(rules.ALERTS) == {"FanlineDatabaseAway", "FanlineUnmonitored"}
    for name, rule in rules.ALERTS.items():
        alert = ALERTS[name]
        assert to_seconds(alert.get("for", "0s")) == rule.wait_seconds
        assert alert["labels"] == {"severity": rule.severity}
        assert set(re.findall(r"by \((\w+)\)", alert["expr"])) == {rule.label} - {""}
    assert ALERTS["FanlineOutboxStuck"]["expr"].endswith(f"> {rules.STUCK_SECONDS}")
    assert ALERTS["FanlineKeyHeld"]["expr"].endswith(f"> {rules.KEY_HELD_SECONDS}")
    growth = ALERTS["FanlineBacklogGrowing"]["expr"]
    assert f"> {rules.LARGE_BACKLOG} " in growth
    assert f"offset {GROWTH_SECONDS // 60}m" in growth


def test_every_alert_has_a_section_in_the_runbook_with_real_commands():
    sections = dict(re.findall(r"^## (\w+)\n(.*?)(?=^## |\Z)", RUNBOOK, re.M | re.S))
    assert list(sections) == list(ALERTS)
    for name, section in sections.items():
        assert ALERTS[name]["annotations"]["runbook"] == f"docs/how-to/runbook.md#{name.lower()}"
        commands = re.findall(r"^fanline (.*)", section, re.M)
        assert commands, name
        for command in commands:
            parse(shlex.split(command, comments=True))
