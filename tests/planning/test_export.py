import pytest

from steelyard.messages.admin import ListClaims, ListHosts
from steelyard.messages.codec import convert_value
from steelyard.messages.reports import HostReport
from steelyard.planning.export import build_fleet_file
from steelyard.planning.snapshot import Snapshot
from tests.planning.fleets import create_snapshot, make_host, make_instance, place_instance


@pytest.mark.parametrize("fixture_name", ["example_cli", "imported_cli"])
def test_export_of_a_fleet_file_is_idempotent(request, fixture_name, cli_factory, file_writer):
    runner = request.getfixturevalue(fixture_name)
    text = runner("export").stdout
    exported_runner = cli_factory("--fleet", file_writer("exported.yaml", text))
    assert exported_runner("export").stdout == text
    for command in ("hosts", "claims", "capacity", "rebalance"):
        assert exported_runner.run_json(command) == runner.run_json(command)


def test_requests_pools_and_devices_survive():
    pools = [
        {"name": name, "kind": "storage", "hosts": ["a"], "inventory": {"DISK_GB": {"total": total}}}
        for name, total in (("first", 10), ("second", 100))
    ]
    snapshot = create_snapshot(
        make_host(
            "a", 8, make_instance("old", 1, name="db"), traits=["SSD"], devices=[{"id": "0", "memory_mb": 9}]
        ),
        make_host("b", 8, up=False, enabled=False, reason="repair"),
        pools=pools,
    )
    place_instance(snapshot, "new", 1, "a", resources={"DISK_GB": 50}, required_traits=["SSD"], devices=[{}])
    snapshot.engine.mark_instance_running("new")
    copy = Snapshot.from_file(build_fleet_file(snapshot))
    for method, params in (("list_hosts", ListHosts()), ("list_claims", ListClaims())):
        assert copy.engine.execute(method, params) == snapshot.engine.execute(method, params)
    assert copy.view.get_instance("new").decode_ask().required_traits == ("SSD",)
    assert copy.view.get_instance("old").decode_ask() is None


def test_missing_instance_is_exported_with_its_resources():
    snapshot = create_snapshot(make_host("a", 8, make_instance("vm", 2)))
    report = make_host("a", 8, {"id": "vm", "is_missing": True})
    snapshot.engine.execute("report_host", convert_value(report, HostReport))
    [instance] = build_fleet_file(snapshot).hosts[0].instances
    assert (instance.is_missing, instance.resources["VCPU"]) == (False, 2)
