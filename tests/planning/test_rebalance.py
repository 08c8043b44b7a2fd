from collections import Counter
from random import Random
from statistics import pstdev
from types import SimpleNamespace

import numpy as np
import pytest

from steelyard.planning.move_planner import MoveOptions
from steelyard.planning.packing.sequencing import Flow, sort_moves
from steelyard.planning.rebalance import RebalanceOptions, plan_rebalance, search
from tests.planning.fleets import create_snapshot, get_destinations, make_host, make_instance, place_instance


def rebalance_fleet(snapshot, goal="even", max_moves=10, max_utilization=1.0, **options):
    rebalance_options = RebalanceOptions(max_moves, max_utilization=max_utilization)
    return plan_rebalance(snapshot, goal, rebalance_options, MoveOptions(timeout_s=120, **options))


def test_selects_single_move_with_highest_gain():
    plan = rebalance_fleet(
        create_snapshot(
            make_host("a", 20, make_instance("half", 8), make_instance("x", 7), make_instance("y", 1)),
            make_host("b", 20),
        )
    )
    assert get_destinations(plan) == {"half": "b"}
    assert plan.loads == {"a": (0.8, 0.4), "b": (0.0, 0.4)}
    assert (plan.before.spread, plan.after.spread, plan.cut_short) == (0.4, 0.0, False)


def test_move_with_zero_or_small_gain_is_skipped():
    assert not rebalance_fleet(
        create_snapshot(make_host("a", 20, make_instance("all", 16)), make_host("b", 20))
    ).moves
    assert not rebalance_fleet(
        create_snapshot(
            make_host("a", 100, make_instance("x", 50), make_instance("y", 4)),
            make_host("b", 100, make_instance("z", 45)),
        )
    ).moves


def test_move_limit_is_enforced_and_reported():
    plan = rebalance_fleet(
        create_snapshot(
            make_host("a", 20, *(make_instance(f"v{n}", 1) for n in range(20))), make_host("b", 20)
        ),
        max_moves=3,
    )
    assert (len(plan.moves), plan.cut_short) == (3, True)


def test_search_stops_at_rejection_limit(monkeypatch):
    monkeypatch.setattr(search, "MAX_REJECTIONS", 3)
    full_host = make_host("a", 20, *(make_instance(f"v{n}", 1) for n in range(20)), cell="one")
    plan = rebalance_fleet(create_snapshot(full_host, make_host("b", 20, cell="two")))
    assert (plan.moves, plan.cut_short) == ([], True)


@pytest.mark.parametrize(
    ("target_fields", "config"),
    [
        ({"enabled": False}, {}),
        ({"up": False}, {}),
        ({}, {"tags": [{"name": "t", "default": "exclude", "members": ["emptiest"]}]}),
        ({}, {"tags": [{"name": "t", "default": "avoid", "members": ["emptiest"]}]}),
        ({"devices": [{"id": "gpu", "memory_mb": 1024}]}, {}),
    ],
)
def test_moves_respect_constraints_and_preferences(target_fields, config):
    hosts = (
        make_host("a", 20, make_instance("x", 8), make_instance("y", 10)),
        make_host("emptiest", 20, **target_fields),
        make_host("next", 20, make_instance("z", 2)),
    )
    assert get_destinations(rebalance_fleet(create_snapshot(*hosts, **config))) == {"x": "next"}


def test_search_continues_beyond_highest_gain_hosts():
    other_cell_hosts = (make_host(f"far-{n}", 20, cell="two") for n in range(40))
    hosts = (
        make_host("a", 20, make_instance("x", 8), make_instance("y", 10), cell="one"),
        make_host("near", 20, make_instance("z", 2), cell="one"),
        *other_cell_hosts,
    )
    assert get_destinations(rebalance_fleet(create_snapshot(*hosts))) == {"x": "near"}


@pytest.mark.parametrize("policy", ["affinity", "soft-affinity"])
def test_affinity_group_is_not_split(policy):
    snapshot = create_snapshot(make_host("a", 20), make_host("b", 20))
    for name in "xy":
        place_instance(snapshot, name, 8, "a", group={"name": "g", "policy": policy})
    assert not rebalance_fleet(snapshot).moves


@pytest.mark.parametrize("goal", ["even", "empty"])
def test_members_of_group_with_unknown_policy_are_not_moved(goal):
    hosts = (
        make_host("a", 40, *(make_instance(name, 8, group="g") for name in "xyz")),
        make_host("b", 40, make_instance("w", 1, group="h")),
    )
    plan = rebalance_fleet(create_snapshot(*hosts), goal)
    assert (plan.moves, plan.unknown_policies[0]) == ([], "g")
    assert rebalance_fleet(create_snapshot(*hosts), goal, policies={"": "soft-anti-affinity"}).moves


def test_consolidation_targets_most_utilized_host_and_skips_idle_hosts():
    hosts = (
        make_host("full", 10, make_instance("a", 3), make_instance("b", 3), make_instance("c", 3)),
        make_host("half", 10, make_instance("d", 3), make_instance("e", 2)),
    )
    plan = rebalance_fleet(
        create_snapshot(*hosts, make_host("low", 10, make_instance("f", 1)), make_host("idle", 99)), "empty"
    )
    assert (get_destinations(plan), plan.emptied) == ({"f": "full"}, ["low"])
    assert (plan.before.hosts_in_use, plan.after.hosts_in_use) == (3, 2)


def test_partial_host_evacuation_is_rolled_back():
    plan = rebalance_fleet(
        create_snapshot(
            make_host("a", 10, make_instance("x", 4), make_instance("y", 3)),
            make_host("b", 10, make_instance("z", 5)),
        ),
        "empty",
    )
    assert (plan.moves, plan.after) == ([], plan.before)


def test_consolidation_moves_affinity_group_together():
    snapshot = create_snapshot(
        make_host("a", 8), make_host("b", 20, *(make_instance(name, 3) for name in "pqr"))
    )
    for name in "xy":
        place_instance(snapshot, name, 2, "a", group={"name": "g", "policy": "affinity"})
    assert get_destinations(rebalance_fleet(snapshot, "empty")) == {"x": "b", "y": "b"}


def test_host_with_unlisted_usage_is_not_evacuated():
    unlisted = {
        "name": "a",
        "inventory": {"VCPU": {"total": 4, "used": 1}},
        "instances": [make_instance("x", 1)],
    }
    assert not rebalance_fleet(
        create_snapshot(unlisted, make_host("b", 20, make_instance("y", 9))), "empty"
    ).moves


@pytest.mark.parametrize("goal", ["even", "empty"])
@pytest.mark.parametrize("seed", range(10))
def test_reported_gain_matches_applied_moves(goal, seed):
    random = Random(seed)
    sizes = {f"h{n}": random.choice([24, 48, 96]) for n in range(8)}
    instances_by_host = {
        name: [make_instance(f"{name}-{n}", random.randint(1, 4)) for n in range(random.randint(1, 6))]
        for name in sizes
    }
    plan = rebalance_fleet(
        create_snapshot(*(make_host(name, sizes[name], *instances_by_host[name]) for name in sizes)), goal
    )
    used = Counter(
        {name: sum(instance["resources"]["VCPU"] for instance in instances_by_host[name]) for name in sizes}
    )
    for move in plan.moves:
        used[move.source] -= move.resources["VCPU"]
        used[move.destination] += move.resources["VCPU"]
        assert used[move.destination] <= sizes[move.destination]
    assert 0 < len(plan.moves) == len(get_destinations(plan)) <= 10
    assert plan.after.spread == pytest.approx(pstdev(used[name] / sizes[name] for name in sizes))
    assert plan.after.hosts_in_use == len(+used)
    assert plan.after.spread < plan.before.spread if goal == "even" else plan.after.hosts_in_use < 8


def test_resource_class_defaults_to_most_utilized(example_cli, fleet_cli_factory):
    assert example_cli.run_json("rebalance")["resource"] == "MEMORY_MB"
    assert example_cli.run_json("rebalance", "--by", "DISK_GB")["resource"] == "DISK_GB"
    assert "they have " in example_cli.run_expecting_error("rebalance", "--by", "RAM")
    assert "no host is up and enabled" in fleet_cli_factory(make_host("a", 8, up=False)).run_expecting_error(
        "rebalance"
    )


def make_sized_instance(name, vcpus, memory_mb):
    return {"id": name, "resources": {"VCPU": vcpus, "MEMORY_MB": memory_mb}}


def test_solver_frees_capacity_on_a_destination_before_it_is_used(monkeypatch):
    hosts = (
        make_host("a", 4, make_sized_instance("wide", 2, 8), memory_mb=8),
        make_host("b", 10, make_sized_instance("small", 2, 1), make_sized_instance("b1", 8, 1), memory_mb=10),
        make_host("c", 8, make_sized_instance("c1", 5, 9), memory_mb=10),
    )
    plan = rebalance_fleet(create_snapshot(*hosts), "empty")
    assert (list(get_destinations(plan).items()), plan.emptied) == ([("small", "c"), ("wide", "b")], ["a"])
    monkeypatch.setattr("steelyard.planning.rebalance.consolidation.is_solver_installed", lambda: False)
    assert not rebalance_fleet(create_snapshot(*hosts), "empty").moves


@pytest.mark.parametrize("seed", range(8))
def test_consolidation_can_be_executed_in_order_within_all_limits(seed):
    random, hosts, used = Random(seed), [], {}
    for index in range(7):
        instances = [
            make_sized_instance(f"{index}-{n}", random.choice([1, 2, 4]), random.choice([1, 2, 6]))
            for n in range(random.randint(1, 4))
        ]
        if index % 2:
            instances[0]["group"] = "g"
        hosts.append(make_host(f"h{index}", 20, *instances, memory_mb=30))
        used[f"h{index}"] = sum((Counter(instance["resources"]) for instance in instances), Counter())
    plan = rebalance_fleet(create_snapshot(*hosts), "empty", 8, 0.8, policies={"g": "anti-affinity"})
    member_hosts = {"h1", "h3", "h5"}
    for move in plan.moves:
        used[move.source].subtract(move.resources)
        used[move.destination].update(move.resources)
        assert used[move.destination] <= Counter(VCPU=16, MEMORY_MB=24)
        if move.group:
            member_hosts = member_hosts - {move.source} | {move.destination}
            assert len(member_hosts) == 3
    assert len(plan.moves) <= 8
    assert sorted(plan.emptied) == [name for name in used if not used[name].total()] != []


def test_max_utilization_limits_destinations_and_relieves_sources(fleet_cli_factory):
    runner = fleet_cli_factory(
        make_host("a", 100, make_instance("x", 80), make_instance("y", 3)),
        make_host("b", 100, make_instance("z", 76)),
    )
    assert runner.run_json("rebalance")["moves"] == []
    plan = runner.run_json("rebalance", "--max-utilization", "80%")
    assert ([move["instance"] for move in plan["moves"]], plan["over_limit"]) == (["y"], [])
    plan = runner.run_json("rebalance", "--max-utilization", "0.78")
    assert (plan["moves"], plan["over_limit"]) == ([], ["a"])
    assert "expected a percentage" in runner.run_expecting_error("rebalance", "--max-utilization", "high")


@pytest.mark.parametrize(
    ("fields", "flag"),
    [
        ({"task_state": "image_backup"}, "--include-busy"),
        ({"resources": {"VCPU": 8, "PCPU": 1}}, "--allow-cold"),
    ],
)
def test_busy_or_pinned_instance_moves_only_on_request(fleet_cli_factory, fields, flag):
    inventory = {"VCPU": {"total": 20}, "PCPU": {"total": 8}}
    runner = fleet_cli_factory(
        make_host(
            "a", 20, make_instance("x", 8, **fields), make_instance("y", 8, **fields), inventory=inventory
        ),
        make_host("b", 20, inventory=inventory),
    )
    assert f"See {flag}.\nNo move was found" in runner("rebalance").stdout
    assert len(runner.run_json("rebalance", flag)["moves"]) == 1


def test_metric_alone_causes_a_move():
    hosts = (
        make_host(
            name, 100, *(make_instance(f"{name}{n}", 5) for n in range(4)), metrics={"cpu.percent": load}
        )
        for name, load in (("hot", 0.95), ("idle", 0.05))
    )
    plan = rebalance_fleet(create_snapshot(*hosts, metrics={"weight_setting": "cpu.percent=-1"}))
    assert {move.destination for move in plan.moves} == {"idle"}


@pytest.mark.parametrize("policy", ["anti-affinity", "affinity"])
def test_violation_is_repaired_or_named(policy):
    def create_fleet(**fields):
        members = [(name, make_instance(f"m{n}", 1, group="g", **fields)) for n, name in enumerate("aab")]
        return create_snapshot(
            *(make_host(host, 99, *(member for name, member in members if name == host)) for host in "abc")
        )

    plan = rebalance_fleet(create_fleet(), policies={"g": policy})
    assert [move.destination for move in plan.moves] == ["a" if policy == "affinity" else "c"]
    assert [violation.repaired for violation in plan.violations] == [True]
    plan = rebalance_fleet(create_fleet(task_state="rebuilding"), policies={"g": policy})
    assert [(violation.group, violation.repaired) for violation in plan.violations] == [("g", False)]


def test_flows_are_paired_so_that_a_blocked_host_is_relieved_first():
    def make_item(row):
        return [SimpleNamespace(row=row)]

    # Host 2 has one free unit. Only a departure from host 1 lets it take the large item of host 0.
    flows = [
        Flow(np.array([2.0]), [make_item(0)], [1]),
        Flow(np.array([1.0]), [make_item(3), make_item(1)], [0, 2]),
    ]
    assignment = sort_moves(flows, np.array([[0.0, 1, 1, 0]]), np.ones(1))
    assert [(item[0].row, row) for item, row in assignment] == [(1, 2), (0, 1), (3, 0)]
