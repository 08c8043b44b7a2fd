"""The files and variables that `nova-scheduler` reads, and their precedence."""

import json

import pytest
from typer.testing import CliRunner

from steelyard.cli import app
from steelyard.nova.check import CheckReport
from steelyard.openstack.nova_conf import get_enabled_filters

FILES = (
    "etc/nova.conf",
    "etc/nova-scheduler.conf",
    "etc/nova.conf.d/20.conf",
    "etc/nova.conf.d/10.conf",
    "etc/nova.conf.d/10.conf.orig",
    "etc/nova.conf.d/.hidden.conf",
    "site.conf",
    "first/a.conf",
    "second/a.conf",
)


@pytest.fixture
def run_check(tmp_path, monkeypatch):
    """Each file enables a filter named by its path. The report's notes are the enabled filters."""

    async def check_deployment(conf):
        return CheckReport([], notes=get_enabled_filters(conf), sources=conf.sources)

    for name in FILES:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"[filter_scheduler]\nenabled_filters = {name}\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "steelyard.openstack.config_sources.list_search_directories",
        lambda: [tmp_path / "missing", (tmp_path / "etc").relative_to(tmp_path)],
    )
    monkeypatch.setattr("steelyard.nova.main.check_deployment", check_deployment)
    return lambda arguments: CliRunner().invoke(app, ["nova-scheduler", "--check", *arguments.split()])


@pytest.mark.parametrize(
    ("arguments", "expected_sources"),
    [
        ("", "etc/nova.conf etc/nova-scheduler.conf etc/nova.conf.d/10.conf etc/nova.conf.d/20.conf"),
        ("--config-file site.conf", "etc/nova.conf.d/10.conf etc/nova.conf.d/20.conf site.conf"),
        ("--config-dir first", "etc/nova.conf etc/nova-scheduler.conf first/a.conf"),
        (
            "--config-dir second --config-file=site.conf --config-dir first",
            "second/a.conf site.conf first/a.conf",
        ),
    ],
)
def test_files_are_read_in_oslo_config_order(run_check, arguments, expected_sources):
    report = json.loads(run_check(f"--json {arguments}").stdout)
    assert report["sources"] == expected_sources.split()
    assert report["notes"] == report["sources"][-1:]


def test_environment_overrides_files_and_only_its_names_are_listed(run_check, monkeypatch):
    monkeypatch.setenv("OS_FILTER_SCHEDULER__ENABLED_FILTERS", "$chosen")
    monkeypatch.setenv("OS_DEFAULT__CHOSEN", "AllHostsFilter")
    monkeypatch.setenv("OS_PLACEMENT__PASSWORD", "secret")
    output = run_check("--config-file site.conf").stdout
    assert "Read: site.conf\nRead: $OS_DEFAULT__CHOSEN\n" in output
    assert "Note: AllHostsFilter" in output
    assert "secret" not in output


def test_missing_default_config_names_the_flag(run_check, monkeypatch):
    monkeypatch.setattr("steelyard.openstack.config_sources.list_search_directories", list)
    result = run_check("")
    assert (result.exit_code, "--config-file" in result.output) == (2, True)
