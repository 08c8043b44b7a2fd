"""`import --os-cloud` and saved REST responses, against a mock cloud."""

import json
import os

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from steelyard.cli import app
from steelyard.importers.merge import import_fleet
from steelyard.messages.fleet_file import FleetGroup
from tests.importers import mock_cloud


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("OS_")]:
        monkeypatch.delenv(name)
    with mock_cloud.run_mock_cloud() as cloud:
        monkeypatch.setenv("OS_CLIENT_CONFIG_FILE", str(cloud.write_clouds_file(tmp_path / "clouds.yaml")))
        yield cloud


def assert_matches_example(fleet):
    expected, _ = import_fleet([mock_cloud.EXAMPLE_DIRECTORY])
    assert fleet.config == expected.config
    assert [replace(host, labels={}, hypervisor_version=0) for host in fleet.hosts] == [
        replace(host, labels={}) for host in expected.hosts
    ]
    assert (fleet.hosts[0].hypervisor_version, fleet.hosts[0].labels["cpu_vendor"]) == (8002000, "Intel")
    assert fleet.groups == (
        FleetGroup(mock_cloud.GROUP_ID, "anti-affinity", max_members=2, display_name="web"),
    )


def test_cloud_import_follows_pagination_and_only_reads(cloud):
    fleet, notes = import_fleet([mock_cloud.EXAMPLE_DIRECTORY / "nova.conf"], cloud="mock")
    assert_matches_example(fleet)
    assert "m0.retired" not in str(notes)
    assert [path for method, path, _ in cloud.requests if method != "GET"] == ["/v3/auth/tokens"]
    versions = {path: version for _, path, version in cloud.requests}
    assert versions["/compute/v2.1/os-hypervisors/detail"] == "compute 2.87"
    assert versions["/compute/v2.1/servers/detail"] == "compute 2.100"


def test_older_cloud_is_read_with_its_own_version(cloud):
    cloud.max_compute_version = "2.79"
    import_fleet([], cloud="mock")
    assert {version for _, path, version in cloud.requests if "detail" in path} == {"compute 2.79"}


def test_provider_deleted_during_import_is_skipped(cloud):
    uuid = "0" * 8 + "-0000" * 3 + "-" + "0" * 12
    cloud.placement_bodies["/resource_providers"]["resource_providers"].append({"uuid": uuid, "name": "gone"})
    assert len(import_fleet([], cloud="mock")[0].hosts) == 7


@pytest.mark.parametrize(
    ("fault", "exit_code", "message"),
    [
        ("password", 7, "HTTP 401"),
        ("role", 7, "HTTP 403"),
        ("server error", 4, "HTTP 500"),
        ("old version", 2, "requires compute API version 2.61"),
        ("unknown cloud", 2, "other"),
    ],
)
def test_failure_prints_one_line_without_password(cloud, tmp_path, fault, exit_code, message):
    cloud.write_clouds_file(
        tmp_path / "clouds.yaml", "wrong-password" if fault == "password" else mock_cloud.PASSWORD
    )
    cloud.error_statuses["/compute/v2.1/servers/detail"] = {"role": 403, "server error": 500}.get(fault)
    cloud.max_compute_version = "2.60" if fault == "old version" else "2.104"
    result = CliRunner().invoke(
        app, ["import", "--os-cloud", "other" if fault == "unknown cloud" else "mock"]
    )
    assert (result.exit_code, result.stdout, len(result.stderr.splitlines())) == (exit_code, "", 1)
    assert message in result.stderr
    assert "-password" not in result.stderr


def test_saved_rest_responses_match_client_exports(tmp_path):
    bodies = {name: {name: items} for name, items in mock_cloud.build_compute_collections().items()}
    for path, body in (bodies | mock_cloud.build_placement_bodies()).items():
        (tmp_path / f"{path.replace('/', '-')}.json").write_text(json.dumps(body))
    assert_matches_example(import_fleet([tmp_path, mock_cloud.EXAMPLE_DIRECTORY / "nova.conf"])[0])


def test_missing_last_page_is_reported(importer, examples_directory):
    page = {"servers": [], "servers_links": [{"rel": "next", "href": "?marker=1"}]}
    assert "last page is missing" in importer(examples_directory / "hosts.csv", first=page)[2]
    assert "last page" not in importer(examples_directory / "hosts.csv", first=page, last={"servers": []})[2]


@pytest.mark.parametrize(
    "shown",
    [
        "aggregates: []\nhypervisor_hostname: node.example\nservice_host: cmp\nvcpus: 8\nmemory_mb: 8192\n"
        "status: disabled\ncpu_info: {arch: aarch64}",
        "+---+---+\n| Field               | Value          |\n+---+---+\n"
        "| hypervisor_hostname | node.example   |\n"
        "| service_host | cmp |\n| vcpus | 8 |\n| memory_mb | 8192 |\n| status | disabled |\n"
        "| cpu_info | arch='aarch64', |\n|   | vendor='ARM' |\n+---+---+",
        {
            "hypervisor": {
                "hypervisor_hostname": "node.example",
                "service": {"host": "cmp"},
                "vcpus": 8,
                "memory_mb": 8192,
                "status": "disabled",
                "cpu_info": '{"arch": "aarch64"}',
            }
        },
    ],
)
def test_hypervisor_show_gives_service_host_status_and_architecture(importer, shown):
    hosts, _, _ = importer(shown=shown)
    assert (hosts["cmp"].enabled, hosts["cmp"].labels["cpu_arch"], hosts["cmp"].inventory["VCPU"].total) == (
        False,
        "aarch64",
        8,
    )
