import subprocess
from pathlib import Path

import yaml

MONITORING_DIRECTORY = Path(__file__).parents[2] / "ops" / "monitoring"


def test_alert_rules_pass_promtool_tests():
    result = subprocess.run(
        ["promtool", "test", "rules", MONITORING_DIRECTORY / "alerts_test.yaml"], capture_output=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_alert_is_tested_inactive_and_firing():
    [group] = yaml.safe_load((MONITORING_DIRECTORY / "alerts.yaml").read_text())["groups"]
    tests = yaml.safe_load((MONITORING_DIRECTORY / "alerts_test.yaml").read_text())["tests"]
    checks = [check for test in tests for check in test["alert_rule_test"]]
    assert {(check["alertname"], bool(check["exp_alerts"])) for check in checks} == {
        (rule["alert"], is_firing) for rule in group["rules"] for is_firing in (False, True)
    }
