import json
import socket

import pytest


def test_place_prints_result_and_leaves_file_unchanged(offline_cli, fleet_file):
    before = fleet_file.read_bytes()
    result = offline_cli("place", "a", "--flavor", "m1.large", "--json")
    [selection] = json.loads(result.stdout)["selections"]
    assert (selection["host"], selection["resources"]) == (
        "cmp-02",
        {"VCPU": 4, "MEMORY_MB": 8192, "DISK_GB": 80},
    )
    assert "Nothing was kept" in result.stderr
    assert fleet_file.read_bytes() == before


def test_place_allocates_fractional_device(offline_cli):
    [selection] = offline_cli.run_json("place", "a", "--gpu-memory", "35G", "--gpu-cores", "10")["selections"]
    assert selection["devices"] == [{"id": "gpu1", "memory_mb": 35840, "cores": 10}]


def test_move_preserves_resources_and_changes_host(offline_cli):
    [selection] = offline_cli.run_json("place", "web-1", "--move")["selections"]
    assert (selection["host"], selection["resources"]["VCPU"]) == ("cmp-02", 4)


def test_explain_shows_device_scores(offline_cli):
    rows = offline_cli.run_table("explain", "--gpu-memory", "25%", "--gpu-policy", "binpack")
    # Slots, cores and memory in use: 2/10 + 25/100 + 1/2, and 1/10 + 0 + 1/4.
    assert ["gpu-01", "gpu0", "NVIDIA", "A100", "0.95", "yes"] in rows
    assert ["gpu-01", "gpu1", "NVIDIA", "A100", "0.35", "no"] in rows


def test_explain_succeeds_with_no_valid_host(offline_cli):
    assert offline_cli("explain", "--vcpu", 1000).stdout.startswith("0 of 4 hosts can take it.")


def test_claims_filter(offline_cli):
    assert [row[0] for row in offline_cli.run_table("claims", "--project", "lab")] == ["INSTANCE", "train-1"]
    assert {claim["instance"] for claim in offline_cli.run_json("claims", "--host", "CMP-01")["claims"]} == {
        "web-1",
        "db-1",
    }
    assert offline_cli("claims", "--unlisted").stdout == "No claims found.\n"


def test_list_commands_paginate(cli, tmp_path):
    hosts = [
        {"name": f"h{index}", "inventory": {}, "instances": [{"id": f"i{index}"}]} for index in range(1_001)
    ]
    (tmp_path / "fleet.json").write_text(json.dumps({"hosts": hosts}))
    large_fleet_cli = cli.with_target("--fleet", tmp_path / "fleet.json")
    assert len({host["name"] for host in large_fleet_cli.run_json("hosts")["hosts"]}) == 1_001
    assert len({claim["instance"] for claim in large_fleet_cli.run_json("claims")["claims"]}) == 1_001


def test_call_reads_params_from_argument_or_stdin(offline_cli):
    params = '{"resources": {"VCPU": 48}}'
    assert json.loads(offline_cli("call", "capacity", params).stdout)["count"] == 2
    assert json.loads(offline_cli("call", "capacity", "-", input=params).stdout)["count"] == 2


@pytest.mark.parametrize("arguments", [("release", "web-1"), ("call", "release", '{"instances": ["web-1"]}')])
def test_unsaved_change_prints_warning(offline_cli, arguments):
    assert "Nothing was kept" in offline_cli(*arguments).stderr


@pytest.mark.parametrize(
    ("arguments", "status", "error_type", "message"),
    [
        (("place", "a"), 2, "InvalidRequest", "give a size"),
        (("place", "a", "--vcpu", "-1"), 2, "InvalidRequest", "VCPU"),
        (("place", "a", "a", "--vcpu", "1"), 2, "InvalidRequest", "listed twice"),
        (("place", "a", "--vcpu", "1", "--tag", "nope=prefer"), 2, "InvalidRequest", "nope"),
        (("place", "a\udcff", "--vcpu", "1"), 2, "InvalidRequest", ""),
        (("explain", "--move"), 2, "InvalidRequest", "--move needs the id"),
        (("call", "nope"), 2, "InvalidRequest", "no method 'nope'"),
        (("call", "release", "{"), 2, "InvalidRequest", "not valid JSON"),
        (("call", "release", "[]"), 2, "InvalidRequest", "Expected `object`"),
        (("why", "web-1"), 2, "InvalidRequest", "no past decisions"),
        (("history",), 2, "InvalidRequest", "no past decisions"),
        (("place", "a", "--ram", "1T"), 3, "NoValidHost", "MEMORY_MB"),
        (("place", "web-1", "--vcpu", "1"), 5, "Conflict", "web-1"),
        (("place", "nobody", "--move"), 6, "NotFound", "nobody"),
    ],
)
def test_error_is_one_line_or_json_with_specific_exit_code(
    offline_cli, arguments, status, error_type, message
):
    result = offline_cli(*arguments, status=status)
    [line] = result.stderr.splitlines()
    assert (result.stdout, message in line) == ("", True)
    error = offline_cli.run_json(*arguments, status=status)["error"]
    assert (error["data"]["type"], message in error["message"]) == (error_type, True)


def test_missing_fleet_and_amqp_url_is_usage_error(cli):
    assert "STEELYARD_AMQP_URL" in cli("hosts", status=2).stderr


@pytest.mark.parametrize("command", [("hosts",), ("tag", "add", "a")])
def test_missing_file_is_invalid_request(cli, tmp_path, command):
    assert "No such file" in cli(*command, "--fleet", tmp_path / "nope.yaml", status=2).stderr


def test_unreachable_broker_exits_with_4_and_redacts_password(cli):
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        url = f"amqp://me:hunter2@127.0.0.1:{bound_socket.getsockname()[1]}/"
        result = cli("hosts", "--amqp-url", url, status=4)
    assert "hunter2" not in result.output
    assert len(result.output.splitlines()) == 1
