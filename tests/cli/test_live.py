"""The commands against real servers and two workers."""

import asyncio
import json
import os
import pty
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import steelyard
from steelyard.admin.config_editor import edit_section
from steelyard.agent.synthetic_hosts import generate_hosts
from steelyard.cli.commands.hosts import disable_hosts
from steelyard.cli.edit_target import EditTarget
from tests.cli.test_terminal import ESCAPED_NAME, UNSAFE_NAME, capture_printable_output


@pytest.fixture(scope="module")
def amqp_url(module_stack):
    module_stack.start_workers(2)
    return module_stack.amqp_url


@pytest.fixture
def live_cli(cli, amqp_url):
    live = cli.with_target("--amqp-url", amqp_url)
    yield live
    if names := [host["name"] for host in live.run_json("hosts")["hosts"]]:
        live("hosts", "remove", *names, "--force")
    live("call", "set_config", '{"config": {}}')


def add_host(live, name, vcpus):
    live("call", "report_host", json.dumps({"name": name, "inventory": {"VCPU": {"total": vcpus}}}))


def list_claims(live):
    return sorted(
        (claim["instance"], claim["host"], claim["state"]) for claim in live.run_json("claims")["claims"]
    )


def test_instance_lifecycle(live_cli):
    add_host(live_cli, "big", 16)
    add_host(live_cli, "small", 8)
    live_cli("place", "vm", "--vcpu", 2, "--dry-run")
    assert list_claims(live_cli) == []
    live_cli("place", "vm", "--vcpu", 2, "--project", "life")
    assert list_claims(live_cli) == [("vm", "big", "claimed")]

    why_output = live_cli("why", "vm").stdout
    assert why_output.startswith("vm was placed on big at 20")
    assert "the cpu weigher" in why_output
    assert [line.split()[0] for line in why_output.splitlines()[-4:-2]] == ["big", "small"]
    assert why_output.endswith("vm is now on big, which has not reported it yet.\n")

    live_cli("place", "vm", "--move")
    assert live_cli("why", "vm").stdout.endswith("vm is now moving from big to small.\n")
    live_cli("finish-move", "vm", "--keep", "source")
    why_output = live_cli("why", "vm").stdout
    assert why_output.startswith("vm was placed on big") and "The move to small was abandoned" in why_output
    assert live_cli("finish-move", "vm", "--keep", "source").stdout.startswith("Nothing changed")

    live_cli("place", "vm", "--move")
    assert list_claims(live_cli) == [("vm", "big", "source"), ("vm", "small", "destination")]
    live_cli("finish-move", "vm", "--keep", "destination")
    assert [claim[:2] for claim in list_claims(live_cli)] == [("vm", "small")]
    assert live_cli("release", "vm", "other").stdout == "Released vm.\nSkipped: nothing is held for other.\n"
    assert list_claims(live_cli) == []

    live_cli("place", "giant", "--vcpu", 99, "--project", "life", status=3)
    assert "VCPU" in live_cli("why", "giant").stdout
    live_cli("why", "nobody", status=6)
    outcomes = [row[2] for row in live_cli.run_table("history", "--instance", "vm")[1:]]
    assert outcomes == ["released", "move_finished", "moved", "move_abandoned", "moved", "placed"]
    assert [
        row[1] for row in live_cli.run_table("history", "--project", "life", "--outcome", "refused")[1:]
    ] == ["giant"]
    assert len(live_cli.run_json("history", "--limit", 2)["decisions"]) == 2


def test_history_commands_escape_control_characters(live_cli):
    add_host(live_cli, UNSAFE_NAME, 8)
    live_cli("place", UNSAFE_NAME, "--vcpu", 1, "--project", UNSAFE_NAME, "--label", f"k={UNSAFE_NAME}")
    live_cli("place", f"big{UNSAFE_NAME}", "--vcpu", 1, "--zone", UNSAFE_NAME, status=3)
    for arguments in (
        ("why", UNSAFE_NAME),
        ("why", f"big{UNSAFE_NAME}"),
        ("history", "--limit", 2),
        ("top",),
    ):
        assert ESCAPED_NAME[:12] in capture_printable_output(live_cli, *arguments)
    assert "script" in capture_printable_output(live_cli, "why", f"no{UNSAFE_NAME}", status=6)


def test_unauthorized_user_exits_with_7(cli, live_cli, module_stack):
    broker, user = module_stack.broker, f"reader-{module_stack.vhost}"
    broker.call_management_api("PUT", f"users/{user}", {"password": "hunter2", "tags": ""})
    broker.call_management_api(
        "PUT", f"permissions/{module_stack.vhost}/{user}", {"configure": "", "write": "", "read": ""}
    )
    reader = cli.with_target("--amqp-url", broker.build_url(module_stack.vhost, user, "hunter2"))
    assert "hunter2" not in reader("history", status=7).output
    assert reader.run_json("why", "vm", status=7)["error"]["data"]["type"] == "Forbidden"


def test_disabled_host_is_not_selected(live_cli):
    add_host(live_cli, "only", 8)
    live_cli("hosts", "disable", "only", "--reason", "fan")
    assert "disabled" in live_cli("place", "vm", "--vcpu", 1, status=3).stderr
    live_cli("hosts", "enable", "only")
    live_cli("place", "vm", "--vcpu", 1)


def test_concurrent_device_disables_lose_no_updates(live_cli, amqp_url):
    devices = [{"id": name, "memory_mb": 1} for name in "abcd"]
    live_cli("call", "report_host", json.dumps({"name": "gpu", "inventory": {}, "devices": devices}))
    with ThreadPoolExecutor() as executor:
        target = EditTarget(amqp_url=amqp_url)
        list(
            executor.map(
                lambda device_id: disable_hosts.__wrapped__(["gpu"], None, [device_id], target=target), "abcd"
            )
        )
    assert live_cli.run_json("hosts", "show", "gpu")["disabled_devices"] == list("abcd")


def test_concurrent_config_edits_lose_no_updates(live_cli, amqp_url):
    async def add_tags(name):
        async with steelyard.connect(amqp_url) as client:
            for index in range(3):
                await edit_section(client, "tag", lambda tags, index=index: tags.add_item(f"{name}{index}"))

    async def run_concurrently():
        await asyncio.gather(*map(add_tags, "abcd"))

    asyncio.run(run_concurrently())
    assert len(live_cli.run_json("tag")["tags"]) == 12


def test_apply_conflicts_if_config_changed_after_diff(live_cli, amqp_url, tmp_path):
    displayed_version = live_cli.run_json("tag", "add", "old")["version"]
    (tmp_path / "empty.yaml").write_text("{}")
    master_fd, slave_fd = pty.openpty()
    command = [sys.executable, "-m", "steelyard", "config", "apply", tmp_path / "empty.yaml"]
    with subprocess.Popen(
        [*command, "--amqp-url", amqp_url], stdin=slave_fd, stdout=subprocess.PIPE
    ) as process:
        first_line = process.stdout.readline()
        live_cli("tag", "add", "meanwhile")
        os.write(master_fd, b"y\n")
    os.close(master_fd)
    os.close(slave_fd)
    assert (first_line, process.returncode) == (b"- tags.old: {}\n", 5)
    live_cli("config", "apply", tmp_path / "empty.yaml", "--yes", "--if-version", displayed_version, status=5)
    assert [tag["name"] for tag in live_cli.run_json("tag")["tags"]] == ["old", "meanwhile"]


def test_demo_rejects_empty_or_production_fleet(live_cli):
    assert "no hosts yet" in live_cli("demo", "--live", status=5).stderr
    add_host(live_cli, "sim-00001", 8)
    add_host(live_cli, "cmp-01", 8)
    assert "cmp-01" in live_cli("demo", "--live", status=5).stderr
    assert len(live_cli.run_json("hosts")["hosts"]) == 2
    assert live_cli.run_json("history", "--project", "demo")["decisions"] == []


def test_demo_leaves_simulated_fleet_unchanged(live_cli, amqp_url):
    with steelyard.blocking(amqp_url) as client:
        for host in generate_hosts(5, seed=1):
            client.send("report_host", host)
    before = live_cli.run_json("hosts")
    output = live_cli("demo", "--live").stdout
    assert output.count("Refused:") == 1
    assert (live_cli.run_json("hosts"), list_claims(live_cli)) == (before, [])
    assert "demo-new was placed on sim-9" in live_cli("why", "demo-new").stdout
