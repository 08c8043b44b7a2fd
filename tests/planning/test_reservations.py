"""Plans on fleets with reservations, quotas and preemptible instances."""

import pytest

from steelyard.messages.admin import ListHosts, Nothing, SetHost
from steelyard.messages.admission import CreateReservation
from steelyard.messages.devices import DeviceEntry
from steelyard.messages.errors import InvalidRequest
from steelyard.messages.fleet_file import FleetFile, FleetReservation
from steelyard.messages.placing import Capacity
from steelyard.planning.drain import plan_drain, select_hosts
from steelyard.planning.export import build_fleet_file
from steelyard.planning.failover import check_failover
from steelyard.planning.move_planner import MoveOptions
from steelyard.planning.rebalance import RebalanceOptions, plan_rebalance
from steelyard.planning.snapshot import Snapshot
from tests.planning.fleets import create_snapshot, make_host, make_instance, place_instance

OPTIONS = MoveOptions(timeout_s=120)


def create_reservation(snapshot, count, vcpus, **fields):
    snapshot.engine.execute("create_reservation", CreateReservation("r", count, {"VCPU": vcpus}, **fields))


def drain_first_host(snapshot):
    return plan_drain(snapshot, select_hosts(snapshot, ["a"]), OPTIONS)


@pytest.mark.parametrize(("project", "outcome"), [(None, "complete"), ("tenant", "impossible")])
def test_only_a_reservation_without_project_serves_evacuations(project, outcome):
    snapshot = create_snapshot(make_host("a", 4, make_instance("x", 4)), make_host("b", 4))
    create_reservation(snapshot, 1, 4, project=project)
    losses = {loss.name: loss for loss in check_failover(snapshot, "host", OPTIONS).losses}
    assert (losses["a"].outcome, losses["b"].unplaced_blocks) == (outcome, {"r": 1})
    plan = drain_first_host(snapshot)
    assert plan.outcome == outcome
    assert [move.request.reservation for move in plan.moves] == ["r"] * (project is None)


def test_drain_places_unused_blocks_again_and_keeps_members_in_their_reservation():
    snapshot = create_snapshot(
        make_host("a", 8, traits=["T"]), make_host("b", 4, traits=["T"], enabled=False)
    )
    create_reservation(snapshot, 2, 4, project="p")
    place_instance(snapshot, "x", 4, "a", project="p", reservation="r")
    snapshot.engine.execute("set_host", SetHost("b", enabled=True))
    plan = drain_first_host(snapshot)
    assert ([move.notes for move in plan.moves], plan.unplaced_blocks) == ([["uses reservation r"]], {"r": 1})


def test_rebalance_leaves_members_and_hosts_with_blocks():
    snapshot = create_snapshot(make_host("a", 8, traits=["T"]), make_host("b", 64, make_instance("y", 9)))
    create_reservation(snapshot, 2, 4, project="p", required_traits=("T",))
    for name in "wx":
        place_instance(snapshot, name, 4, "a", project="p", reservation="r")
    for goal in ("even", "empty"):
        plan = plan_rebalance(snapshot, goal, RebalanceOptions(), OPTIONS)
        assert (plan.moves, plan.skipped) == ([], {"in a reservation": 2})


def test_victim_is_not_moved():
    snapshot = create_snapshot(make_host("a", 4), make_host("b", 8))
    place_instance(snapshot, "spot", 4, "a", preemptible=True)
    place_instance(snapshot, "owner", 4, "a", preempt=True)
    assert [(item.instance, item.reason) for item in drain_first_host(snapshot).stuck] == [
        ("spot", "it has been preempted: stop and release it")
    ]


def test_export_keeps_blocks_members_and_priorities():
    devices = [{"id": name, "memory_mb": 100} for name in "012"]
    snapshot = create_snapshot(make_host("a", 8, devices=devices), make_host("b", 16))
    place_instance(snapshot, "spot", 2, "a", preemptible=True, devices=[{}])
    create_reservation(snapshot, 2, 2, project="p", devices=(DeviceEntry(),))
    place_instance(snapshot, "x", 1, "a", project="p", reservation="r", devices=[{}])
    for name in ("spot", "x"):
        snapshot.engine.mark_instance_running(name)
    copy = Snapshot.from_file(build_fleet_file(snapshot))
    for method, params in (
        ("list_hosts", ListHosts()),
        ("list_reservations", Nothing()),
        ("capacity", Capacity(resources={"VCPU": 1}, preempt=True)),
    ):
        assert copy.engine.execute(method, params) == snapshot.engine.execute(method, params)


def test_member_without_blocks_is_rejected():
    reservation = FleetReservation("r", 1, {"VCPU": 1}, blocks=(), instances=("x",))
    with pytest.raises(InvalidRequest, match="reservations: r: instances: no host with its blocks lists 'x'"):
        Snapshot.from_file(FleetFile(reservations=(reservation,)))


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("vcpus,priority\n4,1\n4,5\n4,-3\n", (2, 1, 1)),
        ("vcpus,spot\n4,yes\n4,no\n", (2, 0, 1)),
        ("vcpus,spot,preempt\n4,yes,\n4,no,no\n", (1, 1, 0)),
        ("vcpus,project\n2,limited\n2,limited\n", (1, 1, 0)),
    ],
)
def test_simulation_applies_priorities_and_quotas(fleet_cli_factory, file_writer, table, expected):
    runner = fleet_cli_factory(make_host("a", 4), quotas=[{"project": "limited", "limits": {"instances": 1}}])
    run = runner.run_json("simulate", file_writer("w.csv", table))["runs"][0]
    assert (run["placed"], run["refused"], run["preempted"]) == expected
