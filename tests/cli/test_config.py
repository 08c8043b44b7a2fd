import json
import os
import pty
import subprocess
import sys

import pytest

import steelyard
from steelyard.admin.config_editor import edit_section
from steelyard.cli.edit_target import EditTarget

TAG = {"name": "reserved", "default": "exclude", "members": ["cmp-01"]}
POLICY = {"name": "shop", "tag": "reserved", "strategy": "prefer"}
POOL = {"name": "ceph", "kind": "storage"}
ACCESS_CONTROL_CONFIG = {"tags": [TAG], "policies": [POLICY], "pools": [POOL]}


@pytest.fixture
def config_writer(tmp_path):
    def write_config(config):
        (tmp_path / "config.yaml").write_text(json.dumps(config))
        return tmp_path / "config.yaml"

    return write_config


def get_config(offline):
    return offline.run_json("config", "show")["config"]


def test_check_needs_no_servers(cli, offline_cli, config_writer):
    assert "is valid" in cli("config", "check", config_writer(ACCESS_CONTROL_CONFIG)).stdout
    misspelled_config = config_writer({"tags": [TAG | {"members": ["cmp-1"]}]})
    assert "cmp-1" in offline_cli("config", "check", misspelled_config).stderr


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"tagz": []}, "tagz"),
        ({"tags": [{"name": "a", "when": "host.nope > 1"}]}, "nope"),
        ({"policies": [POLICY]}, "reserved"),
        ([], "expected sections"),
    ],
)
def test_invalid_config_is_rejected_and_not_saved(
    cli, offline_cli, fleet_file, config_writer, config, message
):
    before = fleet_file.read_bytes()
    assert message in cli("config", "check", config_writer(config), status=2).stderr
    assert message in offline_cli("config", "apply", config_writer(config), status=2).stderr
    assert fleet_file.read_bytes() == before


@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_show_output_round_trips(offline_cli, tmp_path, flags):
    (tmp_path / "shown").write_text(offline_cli("config", "show", *flags).stdout)
    assert offline_cli("config", "diff", tmp_path / "shown").stdout == "No difference.\n"


def test_diff_is_semantic(offline_cli, config_writer):
    other_policy = POLICY | {"name": "other"}
    offline_cli(
        "config", "apply", config_writer(ACCESS_CONTROL_CONFIG | {"policies": [POLICY, other_policy]})
    )
    new_config = {
        "scheduler": {"max_attempts": 3, "claim_ttl_s": 60},
        "tags": [TAG | {"members": ["cmp-02"], "enabled": True}, {"name": "ssd"}],
        "policies": [other_policy, POLICY],
    }
    assert offline_cli("config", "diff", config_writer(new_config)).stdout.splitlines() == [
        "~ scheduler.claim_ttl_s: 600.0 -> 60.0",
        '- pools.ceph: {"kind": "storage"}',
        "~ tags.reserved.members: +cmp-02 -cmp-01",
        "+ tags.ssd: {}",
        "~ policies: the order is now other, shop",
    ]
    assert len(offline_cli.run_json("config", "diff", config_writer(new_config))["changes"]) == 5


@pytest.mark.parametrize("retained_sections", [("tags", "policies"), ("tags", "pools"), ("pools",)])
def test_apply_requires_confirmation_for_removals(offline_cli, config_writer, retained_sections):
    offline_cli("config", "apply", config_writer(ACCESS_CONTROL_CONFIG))
    reduced_config = {section: ACCESS_CONTROL_CONFIG[section] for section in retained_sections}
    assert (
        "--yes" in offline_cli("config", "apply", config_writer(reduced_config), status=2, input="y\n").stderr
    )
    assert get_config(offline_cli) == ACCESS_CONTROL_CONFIG
    offline_cli("config", "apply", config_writer(reduced_config), "--yes")
    assert get_config(offline_cli) == reduced_config


@pytest.mark.parametrize(
    ("response", "status", "config"), [(b"y\n", 0, {}), (b"\n", 1, ACCESS_CONTROL_CONFIG)]
)
def test_apply_prompts_on_terminal(offline_cli, fleet_file, config_writer, response, status, config):
    offline_cli("config", "apply", config_writer(ACCESS_CONTROL_CONFIG))
    master_fd, slave_fd = pty.openpty()
    os.write(master_fd, response)
    command = [sys.executable, "-m", "steelyard", "config", "apply", config_writer({}), "--fleet", fleet_file]
    process = subprocess.run(command, stdin=slave_fd, capture_output=True, text=True)
    os.close(master_fd)
    os.close(slave_fd)
    assert "Drop pools.ceph, tags.reserved, policies.shop?" in process.stderr
    assert (process.returncode, get_config(offline_cli)) == (status, config)


def test_tags_and_policies_are_edited_individually(offline_cli):
    flavors = get_config(offline_cli)["flavors"]
    offline_cli("tag", "add", "reserved", "--default", "exclude", "--member", "cmp-02", "--when", "false")
    offline_cli(
        "tag", "change", "reserved", "--add-member", "cmp-01", "--remove-member", "CMP-02", "--when", ""
    )
    offline_cli("policy", "add", "shop", "--tag", "reserved", "--strategy", "avoid")
    offline_cli("policy", "change", "shop", "--strategy", "prefer")
    assert get_config(offline_cli) == {"flavors": flavors, "tags": [TAG], "policies": [POLICY]}
    assert offline_cli.run_table("tag")[1] == ["reserved", "host", "exclude", "no", "yes", "cmp-01", "-"]
    assert offline_cli.run_table("policy")[1] == ["shop", "reserved", "prefer", "0", "yes", "true"]
    assert [host["name"] for host in offline_cli.run_json("hosts", "--tag", "reserved")["hosts"]] == [
        "cmp-01"
    ]

    offline_cli("tag", "add", "reserved", status=5)
    offline_cli("tag", "change", "typo", status=6)
    offline_cli("tag", "change", "reserved", "--remove-member", "typo", status=6)
    offline_cli("policy", "remove", "typo", status=6)
    offline_cli("tag", "remove", "reserved", status=2)
    offline_cli("policy", "remove", "shop")
    offline_cli("tag", "remove", "reserved")
    assert offline_cli.run_json("tag") == {"tags": []}


async def test_conflicting_edit_retries_from_latest_config():
    async with steelyard.embedded() as client:
        set_config, concurrent_configs = client.set_config, [{"tags": [{"name": "theirs"}]}]

        async def write_after_concurrent_update(**params):
            if concurrent_configs:
                await set_config(config=concurrent_configs.pop())
            return await set_config(**params)

        client.set_config = write_after_concurrent_update
        await edit_section(client, "tag", lambda tags: tags.add_item("mine"))
        assert (await client.get_config()).config == {"tags": [{"name": "theirs"}, {"name": "mine"}]}


def test_concurrently_modified_file_is_not_overwritten(fleet_file):
    with (
        pytest.raises(steelyard.Error, match="changed meanwhile"),
        EditTarget(fleet=fleet_file).edit_document(),
    ):
        fleet_file.write_text("hosts: []\n")
    assert fleet_file.read_text() == "hosts: []\n"
