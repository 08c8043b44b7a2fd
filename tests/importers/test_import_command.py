import pytest
from typer.testing import CliRunner

import steelyard
from steelyard.cli import app
from steelyard.formats.fleet_file import read_fleet
from steelyard.importers.merge import import_fleet


def invoke_import(*arguments):
    return CliRunner().invoke(app, ["import", *map(str, arguments)])


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_import_prints_fleet_file_without_passwords(openstack_directory, tmp_path, flags):
    result = invoke_import(openstack_directory, *flags)
    (tmp_path / "fleet.yaml").write_text(result.stdout)
    assert read_fleet(tmp_path / "fleet.yaml") == import_fleet([openstack_directory])[0]
    assert result.stderr.endswith("Imported 7 hosts, 10 instances and 7 flavors.\n")
    assert "CHANGE" not in result.output


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_special_host_names_round_trip_as_strings(tmp_path, flags):
    names = sorted(["=1+1", "<b>x</b>", "a\x1b[2Jb", "c\x9bd\u202e", "no", "010", "1.10", "1e3", "*a"])
    (tmp_path / "hosts.csv").write_text("\n".join(["name,cpus", *(f"{name},1" for name in names)]))
    result = invoke_import(tmp_path / "hosts.csv", *flags)
    assert result.output.replace("\n", "").isprintable()
    (tmp_path / "fleet.yaml").write_text(result.stdout)
    assert [host.name for host in read_fleet(tmp_path / "fleet.yaml").hosts] == names


def test_a_large_fleet_is_printed_as_json(tmp_path):
    (tmp_path / "hosts.csv").write_text("name,cpus\n" + "".join(f"h{index},1\n" for index in range(5001)))
    assert invoke_import(tmp_path / "hosts.csv").stdout.startswith('{"config"')


def test_missing_file_prints_single_line_error(tmp_path):
    result = invoke_import(tmp_path / "absent.json")
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.endswith("absent.json: No such file or directory\n")


async def test_engine_computes_capacity_of_imported_fleet(openstack_directory):
    fleet, _ = import_fleet([openstack_directory])
    flavors = {flavor.pop("name"): flavor for flavor in fleet.config.pop("flavors")}
    async with steelyard.embedded(fleet) as client:

        async def get_capacity(name, **overrides):
            return (await client.call("capacity", flavors[name] | overrides))["count"]

        # Only the two ssd hosts: (249220 - 73728) // 65536 and (249220 - 8192) // 65536.
        assert await get_capacity("r1.db") == 2 + 3
        assert await get_capacity("g2.a100", project="c9ee37471ec847ccb3fc866455977811") == 1
        assert await get_capacity("g2.a100", project="another") == 0


async def test_a_request_tolerates_a_taint_by_naming_its_tag(examples_directory):
    request = {"resources": {"VCPU": 1}, "devices": [{"models": ["A100"]}]}
    async with steelyard.embedded(import_fleet([examples_directory / "kubernetes"])[0]) as client:
        assert (await client.call("capacity", request))["count"] == 0
        assert (await client.call("capacity", request | {"tags": {"nvidia.com/gpu": "prefer"}}))["count"] == 2
