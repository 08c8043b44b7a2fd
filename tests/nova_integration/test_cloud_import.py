"""`import --os-cloud` against real Placement, with a mock of Keystone and Nova's API."""

import json
import os
import socket
import subprocess
import uuid
from contextlib import contextmanager
from urllib.request import Request, urlopen

import pytest

from tests.benchmarks.nova_peer import build_placement_argv
from tests.benchmarks.nova_schedulers import STEELYARD_COMMAND
from tests.importers import mock_cloud

CONFIG = """[api]
auth_strategy = noauth2
[placement_database]
connection = sqlite:///{directory}/placement.db
sync_on_startup = true
"""


@contextmanager
def run_placement(directory):
    """Yield a client of a Placement server whose SQLite database is in `directory`."""
    (directory / "placement.conf").write_text(CONFIG.format(directory=directory))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = build_placement_argv([f"--bind=fd://{listener.fileno()}", "--timeout=120"])
        env = {"OS_PLACEMENT_CONFIG_DIR": str(directory)}
        with subprocess.Popen(command, env=env, pass_fds=[listener.fileno()]) as server:
            try:
                yield PlacementClient(f"http://127.0.0.1:{listener.getsockname()[1]}")
            finally:
                server.terminate()


class PlacementClient:
    def __init__(self, url):
        self.url = url

    def send_request(self, method, path, body=None):
        headers = {
            "X-Auth-Token": mock_cloud.TOKEN,
            "OpenStack-API-Version": "placement 1.14",
            "Content-Type": "application/json",
        }
        with urlopen(
            Request(self.url + path, json.dumps(body or {}).encode(), headers, method=method), timeout=120
        ):
            pass

    def add_provider(self, provider, inventories, usages, traits=()):
        path = f"/resource_providers/{provider['uuid']}"
        fields = {key: provider[key] for key in ("uuid", "name", "parent_provider_uuid") if provider.get(key)}
        self.send_request("POST", "/resource_providers", fields)
        for name in [name for name in inventories if name.startswith("CUSTOM_")]:
            self.send_request("PUT", f"/resource_classes/{name}")
        self.send_request(
            "PUT", f"{path}/inventories", {"inventories": inventories, "resource_provider_generation": 0}
        )
        self.send_request(
            "PUT", f"{path}/traits", {"traits": list(traits), "resource_provider_generation": 1}
        )
        for name, used in usages.items():
            while used:
                amount = min(used, inventories[name].get("max_unit", used))
                allocations = {provider["uuid"]: {"resources": {name: amount}}}
                body = {"allocations": allocations, "project_id": "p", "user_id": "u"}
                self.send_request("PUT", f"/allocations/{uuid.uuid4()}", body)
                used -= amount


@pytest.fixture
def placement(tmp_path):
    with run_placement(tmp_path) as placement:
        bodies = mock_cloud.build_placement_bodies()
        providers = bodies["/resource_providers"]["resource_providers"]
        for provider in sorted(providers, key=lambda provider: bool(provider["parent_provider_uuid"])):
            path = f"/resource_providers/{provider['uuid']}"
            inventories, usages = (bodies[f"{path}/{name}"][name] for name in ("inventories", "usages"))
            placement.add_provider(provider, inventories, usages, ["HW_CPU_X86_AVX2"])
        yield placement


def run_import(*arguments, env=None):
    clean_env = {name: value for name, value in os.environ.items() if not name.startswith("OS_")}
    command = [STEELYARD_COMMAND, "import", "--json", *arguments]
    return json.loads(
        subprocess.run(command, env=clean_env | (env or {}), check=True, stdout=subprocess.PIPE).stdout
    )


def test_cloud_import_matches_exported_files_and_finds_shared_storage(placement, tmp_path):
    expected = run_import(mock_cloud.EXAMPLE_DIRECTORY)
    storage_uuid, aggregate_uuid = str(uuid.uuid4()), str(uuid.uuid4())
    provider = {"uuid": storage_uuid, "name": "nfs"}
    placement.add_provider(provider, {"DISK_GB": {"total": 9000}}, {}, ["MISC_SHARES_VIA_AGGREGATE"])
    host_uuids = [row["ID"] for row in mock_cloud.load_example("hypervisors")[:2]]
    for provider_uuid in (storage_uuid, *host_uuids):
        placement.send_request("PUT", f"/resource_providers/{provider_uuid}/aggregates", [aggregate_uuid])

    with mock_cloud.run_mock_cloud(placement.url) as cloud:
        env = {"OS_CLIENT_CONFIG_FILE": str(cloud.write_clouds_file(tmp_path / "clouds.yaml"))}
        fleet = run_import("--os-cloud", "mock", mock_cloud.EXAMPLE_DIRECTORY / "nova.conf", env=env)

    assert not any(path.startswith("/placement") for _, path, _ in cloud.requests)
    for field in ("name", "inventory", "instances", "zone", "enabled", "up"):
        assert [host.get(field) for host in fleet["hosts"]] == [host.get(field) for host in expected["hosts"]]
    assert all("HW_CPU_X86_AVX2" in host["traits"] for host in fleet["hosts"])
    assert [(pool["name"], pool["hosts"]) for pool in fleet["config"]["pools"]] == [
        ("nfs", ["cmp-a01", "cmp-a02"])
    ]
