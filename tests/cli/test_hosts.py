import json

import pytest


def get_host_states(offline):
    return {host["name"]: (host["enabled"], host["reason"]) for host in offline.run_json("hosts")["hosts"]}


def test_list_shows_hosts_and_device_usage(offline_cli):
    rows = offline_cli.run_table("hosts")
    assert ["cmp-01", "up", "az1", "2", "20/64", "139,264/262,144", "680/2,000", "-"] in rows
    assert ["gpu-01", "gpu0", "NVIDIA", "A100", "ok", "1/10", "25/100", "10,240/40,960"] in rows
    assert [row[0] for row in offline_cli.run_table("hosts", "list", "--zone", "az2")] == [
        "HOST",
        "cmp-02",
        "cmp-03",
    ]


def test_show_prints_host_details(offline_cli):
    rows = offline_cli.run_table("hosts", "show", "CMP-03")
    assert ["reason", "failed", "fan"] in rows
    assert ["VCPU", "0", "96", "96"] in rows


def test_disable_and_enable_are_saved(offline_cli):
    offline_cli("hosts", "disable", "CMP-01", "cmp-02", "--reason", "ticket #12")
    offline_cli("hosts", "enable", "cmp-03", "cmp-02")
    assert get_host_states(offline_cli) == {
        "cmp-01": (False, "ticket #12"),
        "cmp-02": (True, None),
        "cmp-03": (True, None),
        "gpu-01": (True, None),
    }


def test_devices_are_enabled_and_disabled_individually(offline_cli):
    offline_cli("hosts", "disable", "gpu-01", "--card", "gpu0")
    offline_cli("hosts", "disable", "gpu-01", "--card", "gpu1")
    offline_cli("hosts", "enable", "gpu-01", "--card", "gpu0")
    host = offline_cli.run_json("hosts", "show", "gpu-01")
    assert (host["enabled"], [device["enabled"] for device in host["devices"]]) == (True, [True, False])


def test_missing_disabled_device_stays_disabled(offline_cli, fleet_file):
    fleet_file.write_text(
        fleet_file.read_text().replace("name: gpu-01", "name: gpu-01\n    disabled_devices: [gone]")
    )
    offline_cli("hosts", "disable", "gpu-01", "--card", "gpu0")
    assert offline_cli.run_json("hosts", "show", "gpu-01")["disabled_devices"] == ["gone", "gpu0"]


def test_remove_needs_force_for_a_host_with_instances(offline_cli):
    assert "--force" in offline_cli("hosts", "remove", "cmp-02", "cmp-01", status=5).stderr
    offline_cli("hosts", "remove", "cmp-02")
    offline_cli("hosts", "remove", "cmp-01", "--force")
    assert list(get_host_states(offline_cli)) == ["cmp-03", "gpu-01"]


@pytest.mark.parametrize(
    "arguments",
    [("disable", "cmp-01", "typo"), ("remove", "cmp-02", "typo"), ("disable", "gpu-01", "--card", "typo")],
)
def test_unknown_name_leaves_file_unchanged(offline_cli, fleet_file, arguments):
    before = fleet_file.read_bytes()
    assert "typo" in offline_cli("hosts", *arguments, status=6).stderr
    assert fleet_file.read_bytes() == before


def test_fleet_option_before_subcommand_is_rejected(cli, fleet_file):
    assert "unexpected extra" in cli("hosts", "--fleet", fleet_file, "disable", "cmp-01", status=2).stderr


def test_header_comments_are_preserved_and_others_require_drop_comments(offline_cli, fleet_file):
    fleet_file.write_text(fleet_file.read_text().replace("zone: az1", "zone: az1  # by the door", 1))
    assert "--drop-comments" in offline_cli("hosts", "disable", "cmp-01", status=2).stderr
    assert "by the door" in fleet_file.read_text()
    offline_cli("hosts", "disable", "cmp-01", "--drop-comments")
    assert fleet_file.read_text().startswith("# A small fleet")
    assert get_host_states(offline_cli)["cmp-01"] == (False, None)


def test_save_preserves_format_mode_and_symlinks(cli, tmp_path):
    target_path, symlink_path = tmp_path / "real.json", tmp_path / "link.json"
    target_path.write_text(json.dumps({"hosts": [{"name": "a", "inventory": {}}]}))
    target_path.chmod(0o640)
    symlink_path.symlink_to(target_path)
    cli("hosts", "disable", "a", "--fleet", symlink_path)
    assert json.loads(target_path.read_text()) == {
        "hosts": [{"name": "a", "inventory": {}, "enabled": False}]
    }
    assert (target_path.stat().st_mode & 0o777, sorted(tmp_path.iterdir())) == (
        0o640,
        [symlink_path, target_path],
    )
