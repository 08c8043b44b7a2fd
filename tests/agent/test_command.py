import logging
import socket

import pytest
import structlog
import yaml
from typer.testing import CliRunner

from steelyard.cli import app


@pytest.fixture(autouse=True)
def isolated_logging(monkeypatch):
    """The command points the logs at the runner's stream, which is closed afterwards."""
    monkeypatch.setattr(logging.root, "handlers", [])
    yield
    structlog.reset_defaults()


def invoke_agent(*arguments):
    return CliRunner().invoke(app, ["agent", *map(str, arguments)])


def get_printed_hosts(*arguments):
    result = invoke_agent("--print", *arguments)
    assert result.exit_code == 0, result.output
    return yaml.safe_load(result.stdout)["hosts"]


def test_flags_override_config_file(tmp_path):
    config = tmp_path / "agent.yaml"
    config.write_text(
        "zone: az1\nrack: r1\ntraits: [B]\nlabels: {model: old, row: a}\n"
        "inventory: {VCPU: {total: 64, reserved: 4}}\n"
    )
    flags = "--zone az2 --cell c --trait A --label model=new --ratio VCPU=1.5 --total PGPU=2"
    [host] = get_printed_hosts("--config", config, *flags.split())
    assert [host[key] for key in ("name", "zone", "cell", "rack")] == [socket.gethostname(), "az2", "c", "r1"]
    assert (host["traits"], host["labels"]) == (["A", "B"], {"model": "new", "row": "a"})
    assert host["inventory"]["VCPU"] == {"total": 64, "reserved": 4, "allocation_ratio": 1.5}
    assert host["inventory"]["PGPU"] == {"total": 2}


def test_the_printed_report_is_a_fleet_file(tmp_path):
    (tmp_path / "fleet.yaml").write_text(
        invoke_agent("--print", "--name", "h1", "--libvirt", "test:///default").stdout
    )
    listing = CliRunner().invoke(app, ["claims", "--fleet", str(tmp_path / "fleet.yaml")])
    assert "6695eb01-f6a4-8304-79aa-97f2502e193f" in listing.output


def test_printed_report_excludes_warnings(tmp_path):
    [host] = get_printed_hosts("--libvirt", f"test://{tmp_path}/missing.xml")
    assert "instances" not in host


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("", "STEELYARD_AMQP_URL"),
        ("--ratio VCPU=many", "--ratio"),
        ("--ratio VCPU=nan", "inventory.VCPU.allocation_ratio"),
        ("--reserved MEMORY=512", "inventory.MEMORY needs a total"),
        ("--total vcpu=4", "capitals"),
        ("--disk-path /no/such/place", "is not a directory"),
        ("--config /no/such/file.yaml", "/no/such/file.yaml"),
        ("--simulate 3 --zone az1", "--zone does not apply"),
        ("--name h1 build-failure a", "--name goes after build-failure"),
    ],
)
def test_invalid_flag_error_names_cause(arguments, expected_message):
    result = invoke_agent(*arguments.split())
    assert result.exit_code == 2
    assert expected_message in result.stderr


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("zome: az1", "zome"),
        ("traits: A", "traits"),
        ("inventory: [VCPU]", "inventory"),
        ("inventory: {VCPU: {used: 3}}", "used"),
        ("- zone", "object"),
    ],
)
def test_invalid_file_error_names_cause(tmp_path, text, expected_message):
    (tmp_path / "agent.yaml").write_text(text)
    result = invoke_agent("--print", "--config", tmp_path / "agent.yaml", "--trait", "B")
    assert result.exit_code == 2
    assert expected_message in result.stderr
