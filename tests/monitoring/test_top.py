import os
import pty
import select
import subprocess
import sys
import termios

import pytest
from rich.console import Console
from typer.testing import CliRunner

import steelyard
from steelyard.cli import app
from steelyard.cli.views.top import render_dashboard
from steelyard.monitoring import fleet_poller
from steelyard.monitoring.fleet_poller import FleetPoller
from tests.support import build_clean_env
from tests.support.process import TIMEOUT_S


@pytest.fixture
async def client():
    async with steelyard.embedded() as client:
        yield client


async def add_host(client, name, used=0, **extra_fields):
    await client.call(
        "report_host", {"name": name, "inventory": {"VCPU": {"total": 100, "used": used}}, **extra_fields}
    )


def render_screen(summary, width=100, height=24, error_message=None):
    console = Console(width=width, height=height, color_system=None)
    with console.capture() as capture:
        console.print(render_dashboard(summary, width, height, error_message))
    return capture.get()


async def test_hosts_are_sorted_by_severity(client):
    await add_host(client, "a-idle")
    await add_host(client, "b-full", used=95)
    await add_host(client, "c-card", devices=[{"id": "g", "memory_mb": 1, "healthy": False}])
    await add_host(client, "d-failing", failed_builds=2)
    await client.set_host(name="e-down", create=True)
    await client.set_host(name="f-retired", create=True, enabled=False)
    summary = await FleetPoller(client).poll_summary()
    assert "".join(host.name[0] for host in summary.hosts) == "edcbaf"
    text = render_screen(summary)
    for expected_text in ("6 hosts: 4 up, 2 down", "(2 failed builds)", "(1 unhealthy GPU)", " 95%"):
        assert expected_text in text


async def test_gpu_capacity_use_and_health_are_shown(client):
    devices = [
        {"id": str(index), "model": "A100", "memory_mb": 1_000, "healthy": index > 0} for index in range(3)
    ]
    await add_host(client, "h1", devices=devices)
    await client.select_destinations(
        instances=["job"], resources={}, devices=[{"memory_mb": 500, "cores": 20}]
    )
    lines = render_screen(await FleetPoller(client).poll_summary()).splitlines()
    assert "3 GPUs: 1 unhealthy" in lines[0]
    assert [line.split()[-3:] for line in lines if line.startswith("A100")] == [
        ["50%", "1", "2"],
        ["25%", "500", "2,000"],
        ["10%", "20", "200"],
    ]


async def test_status_sums_zones_and_follows_duplicates(client):
    listing = [{"id": "vm", "resources": {"VCPU": 2}}]
    for name, zone in (("a", "az1"), ("b", "az1"), ("c", "az2"), ("disabled", "az2"), ("zoneless", None)):
        await add_host(client, name, used=10, zone=zone, instances=listing if name in "ac" else [])
    await client.set_host(name="disabled", enabled=False)
    status = await client.call("get_status")
    assert status["zones"] == {
        "az1": {"VCPU": {"capacity": 200, "used": 22}},
        "az2": {"VCPU": {"capacity": 100, "used": 12}},
    }
    assert (status["duplicated"], status["duplicates"]) == (1, {"vm": ["a", "c"]})
    await add_host(client, "c", instances=[])
    assert (await client.get_status()).duplicated == 0


async def test_large_fleet_is_read_one_page_per_poll(client, monkeypatch):
    monkeypatch.setattr(fleet_poller, "HOSTS_PER_REFRESH", 10)
    for index in range(25):
        await add_host(client, f"h{index:02}", used=index)
    poller = FleetPoller(client)
    summaries = [await poller.poll_summary() for _ in range(4)]
    assert [(summary.scanned_host_count, summary.hosts[0].name) for summary in summaries] == [
        (10, "h09"),
        (20, "h19"),
        (25, "h24"),
        (25, "h24"),
    ]
    assert "HOST (10 read)" in render_screen(summaries[0])
    for index in range(15, 25):
        await client.remove_host(name=f"h{index}")
    assert len((await poller.poll_summary()).hosts) == 15


async def test_decisions_show_their_host_or_their_reason(client):
    await add_host(client, "h1")
    await client.select_destinations(instances=("small",), resources={"VCPU": 1})
    with pytest.raises(steelyard.NoValidHost):
        await client.select_destinations(instances=("huge",), resources={"VCPU": 500})
    *_, rejected_line, placed_line = render_screen(await FleetPoller(client).poll_summary()).splitlines()
    assert placed_line.split()[1:] == ["small", "placed", "h1", "(only", "host)"]
    assert rejected_line.split()[1:3] == ["huge", "refused"]
    assert "VCPU" in rejected_line


@pytest.mark.parametrize(("width", "height"), [(80, 24), (40, 12), (200, 60)])
async def test_user_text_is_escaped_and_output_fits_the_terminal(client, width, height):
    for index in range(40):
        await add_host(client, f"[red]\x1b[2J\n{index}" + "x" * 200)
        await client.select_destinations(instances=(f"[/]\x9b{index}" + "y" * 200,), resources={"VCPU": 1})
    text = render_screen(
        await FleetPoller(client).poll_summary(), width, height, error_message="[/]\x1b" * 100
    )
    assert r"[red]\x" in text
    assert r"[/]\x9b" in text
    assert all(line.isprintable() and len(line) <= width for line in text.splitlines())
    assert len(text.splitlines()) == height


@pytest.fixture
def fleet_file(tmp_path):
    (tmp_path / "fleet.yaml").write_text("hosts: [{name: cmp-01, inventory: {VCPU: {total: 8, used: 2}}}]")
    return str(tmp_path / "fleet.yaml")


def test_non_interactive_mode_prints_one_screen(fleet_file):
    result = CliRunner().invoke(app, ["top", "--fleet", fleet_file])
    assert result.exit_code == 0
    assert "1 host: 1 up" in result.output


def test_interactive_mode_exits_on_q_and_restores_the_terminal(fleet_file):
    master_fd, terminal_fd = pty.openpty()
    original_attributes = termios.tcgetattr(terminal_fd)
    command = [sys.executable, "-m", "steelyard", "top", "--fleet", fleet_file]
    process = subprocess.Popen(
        command, stdin=terminal_fd, stdout=terminal_fd, env=build_clean_env({"TERM": "xterm"})
    )

    def read_output_until(expected):
        output = b""
        while expected not in output:
            assert select.select([master_fd], [], [], TIMEOUT_S)[0]
            output += os.read(master_fd, 65536)

    try:
        read_output_until(b"cmp-01")
        os.write(master_fd, b"q")
        read_output_until(b"\x1b[?1049l")  # Back from the alternate screen.
        assert process.wait(TIMEOUT_S) == 0
        assert termios.tcgetattr(terminal_fd) == original_attributes
    finally:
        process.kill()
        os.close(master_fd)
        os.close(terminal_fd)
