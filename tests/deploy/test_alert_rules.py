import re
import shlex
import subprocess

import pytest
import yaml

from fanline.durations import to_seconds
from fanline.maintenance.monitoring import runbook
from fanline.maintenance.monitoring.concerns import KINDS
from tests.deploy.commands import parse
from tests.support.observing import ROOT, RULES_FILE, promtool

ALERTS = {r["alert"]: r for r in yaml.safe_load(RULES_FILE.read_text())["groups"][0]["rules"]}
RUNBOOK = (ROOT / "docs/how-to/runbook.md").read_text()
OF_RELEASE_1 = """NewDeadLetters BreakerOpen BacklogGrowing OutboxStuck JobFailed NoWorker
    ArchiverBehind BrokerAway DatabaseAway Unmonitored"""


def case(name, series, values, labels, wait_seconds):
    """With a step of 15 s. The condition begins at 15 s, and ends soon after the wait."""
    summary = re.sub(r"{{.*?}}", "push", ALERTS[name]["annotations"]["summary"])
    annotations = {"summary": summary, "runbook": f"docs/how-to/runbook.md#{name.lower()}"}
    firing = [{"exp_labels": labels, "exp_annotations": annotations}]
    steps = -(-wait_seconds // 15)
    expected = {steps: [], steps + 1: firing, steps + 3: []}
    return {
        "interval": "15s",
        "input_series": [{"series": each, "values": values.format(steps + 1)} for each in series],
        "alert_rule_test": [
            {"alertname": name, "eval_time": f"{15 * step}s", "exp_alerts": alerts}
            for step, alerts in expected.items()
        ],
    }


@pytest.mark.compatibility
def test_promtool_finds_each_alert_quiet_then_firing_then_resolved(tmp_path):
    unscraped = ["fanline_server_up"], "1 stale _x9 1", {"severity": "critical"}, 120
    cases = [case("FanlineUnmonitored", *unscraped)]
    for kind, known in KINDS.items():
        subject = "push" * bool(known.label)
        own = f'kind="{kind}",consumer="{subject}",subject="{subject}"'
        series = [f'fanline_concern{{{own},instance="{at}"}}' for at in ("serve", "scheduler")]
        labels = {"severity": known.severity} | ({known.label: subject} if subject else {})
        cases.append(case(known.alert, series, "0 1x{} stale", labels, known.wait_seconds))
    tests = {"rule_files": [str(RULES_FILE)], "evaluation_interval": "15s", "tests": cases}
    (file := tmp_path / "cases.yml").write_text(yaml.safe_dump(tests))
    tested = subprocess.run([promtool(), "test", "rules", file], capture_output=True, text=True)
    assert tested.returncode == 0, tested.stdout + tested.stderr


def test_every_kind_of_concern_has_a_rule_like_the_webhooks():
    assert list(ALERTS) == [*(known.alert for known in KINDS.values()), "FanlineUnmonitored"]
    assert {f"Fanline{name}" for name in OF_RELEASE_1.split()} <= set(ALERTS)
    for kind, known in KINDS.items():
        alert = ALERTS[known.alert]
        assert f'fanline_concern{{kind="{kind}"}}' in alert["expr"]
        assert to_seconds(alert.get("for", "0s")) == known.wait_seconds
        assert alert["labels"] == {"severity": known.severity}
        assert set(re.findall(r"by \((\w+)\)", alert["expr"])) == {known.label} - {""}


def test_every_alert_has_a_section_in_the_runbook_with_real_commands():
    sections = dict(re.findall(r"^## (\w+)\n(.*?)(?=^## |\Z)", RUNBOOK, re.M | re.S))
    assert list(sections) == list(ALERTS)
    for name, section in sections.items():
        assert ALERTS[name]["annotations"]["runbook"] == f"docs/how-to/runbook.md#{name.lower()}"
        commands = re.findall(r"^fanline (.*)", section, re.M)
        assert commands, name
        for command in commands:
            parse(shlex.split(command, comments=True))
    for kind, known in KINDS.items():
        assert runbook.section(kind).markdown == sections[known.alert].strip()
        for command in re.findall(r"`fanline (.*?)`", known.remedy.format("push")):
            parse(shlex.split(command))
