"""Plans for guests with NUMA topologies."""

from steelyard.messages.admin import ListHosts
from steelyard.planning.drain import plan_drain, select_hosts
from steelyard.planning.export import build_fleet_file
from steelyard.planning.failover import check_failover
from steelyard.planning.move_planner import MoveOptions
from steelyard.planning.snapshot import Snapshot
from tests.engine.numa.hosts import build_node, build_numa_host
from tests.planning.fleets import create_snapshot, get_destinations, place_instance

RESOURCES = {"PCPU": 4, "MEMORY_MB": 1024}
GUEST = {
    "id": "nfv",
    "resources": RESOURCES,
    "numa": [{"node": 0, "resources": RESOURCES, "page_size_kb": 4, "pinned_cpus": [0, 1, 2, 3]}],
}
SOURCE = build_numa_host("source", instances=[GUEST])
# It has 6 free dedicated CPUs, but only 2 on each node.
SPLIT = build_numa_host("split", *(build_node(node, dedicated=1) for node in range(3)))


def drain_source(snapshot):
    return plan_drain(snapshot, select_hosts(snapshot, ["source"]), MoveOptions(timeout_s=120))


def test_adopted_guest_needs_one_node_and_moves_cold():
    plan = drain_source(create_snapshot(SOURCE, SPLIT))
    assert (plan.outcome, plan.shortfall) == ("impossible", RESOURCES)
    assert "PCPU" in plan.stuck[0].reason
    plan = drain_source(create_snapshot(SOURCE, SPLIT, build_numa_host("whole", build_node(0))))
    assert (get_destinations(plan), plan.moves[0].notes) == ({"nfv": "whole"}, ["cold: pinned CPUs"])


def test_failover_checks_nodes():
    for other, expected in ((SPLIT, "impossible"), (build_numa_host("whole"), "complete")):
        losses = check_failover(create_snapshot(SOURCE, other), "host", MoveOptions()).losses
        assert {loss.name: loss.outcome for loss in losses}["source"] == expected


def test_export_keeps_pinned_cpus():
    snapshot = create_snapshot(SOURCE)
    place_instance(snapshot, "new", 0, "source", resources={"PCPU": 2, "MEMORY_MB": 512})
    snapshot.engine.mark_instance_running("new")
    copy = Snapshot.from_file(build_fleet_file(snapshot))
    assert copy.engine.execute("list_hosts", ListHosts()) == snapshot.engine.execute(
        "list_hosts", ListHosts()
    )


def test_capacity_names_numa_only_where_amounts_suffice(fleet_cli_factory):
    arguments = ("capacity", "--resource", "PCPU=4", "--ram", "1G")
    assert fleet_cli_factory(SPLIT).run_json(*arguments)["bottlenecks"] == ["numa"]
    assert fleet_cli_factory(SOURCE).run_json(*arguments)["bottlenecks"] == ["PCPU"]
    assert fleet_cli_factory(SOURCE).run_json(*arguments, "--add-hosts", 1, "--like", "source")["gain"] == 2
