from collections import Counter
from itertools import product
from random import Random

import pytest

from steelyard.messages.codec import convert_value
from steelyard.messages.placing import SelectDestinations
from steelyard.planning import evacuation
from steelyard.planning.drain import plan_drain, select_hosts
from steelyard.planning.move_planner import MoveOptions
from tests.planning.fleets import create_snapshot, get_destinations, make_host, make_instance, place_instance


def drain_hosts(snapshot, *names, **options):
    return plan_drain(snapshot, select_hosts(snapshot, names), MoveOptions(**{"timeout_s": 120} | options))


def make_group(policy, scope="host"):
    return {"name": "g", "policy": policy, "scope": scope}


def test_largest_instance_is_moved_first():
    snapshot = create_snapshot(
        make_host("old", 16, make_instance("a-small", 2), make_instance("big", 8)),
        make_host("x", 8),
        make_host("y", 2),
    )
    assert list(get_destinations(drain_hosts(snapshot, "old")).items()) == [("big", "x"), ("a-small", "y")]


def test_drained_hosts_never_receive_each_others_instances():
    snapshot = create_snapshot(
        make_host("A", 64, make_instance("a", 3)),
        make_host("b", 64, make_instance("b", 2)),
        make_host("c", 4),
    )
    plan = drain_hosts(snapshot, "a", "B", "A")
    assert (plan.hosts, get_destinations(plan)) == (["A", "b"], {"a": "c"})
    (unmovable,) = plan.stuck
    assert (unmovable.instance, unmovable.host) == ("b", "b")
    assert "2 are being drained" in unmovable.reason
    assert "1 lacks VCPU (the most free is 1)" in unmovable.reason


def test_move_preserves_original_constraints():
    snapshot = create_snapshot(
        make_host("old", 8, zone="z", traits=["SSD"]),
        make_host("no-ssd", 64, zone="z"),
        make_host("elsewhere", 64, zone="y", traits=["SSD"]),
        make_host("sibling", 64, zone="z", traits=["SSD"]),
        make_host("right", 4, zone="z", traits=["SSD"]),
    )
    place_instance(
        snapshot, "a", 1, "old", zone="z", required_traits=["SSD"], group=make_group("anti-affinity")
    )
    place_instance(snapshot, "b", 1, "sibling", group=make_group("anti-affinity"))
    assert get_destinations(drain_hosts(snapshot, "old")) == {"a": "right"}


@pytest.mark.parametrize(("free_vcpus", "expected"), [(5, {"a": "y", "b": "y"}), (4, {})])
def test_affinity_group_moves_atomically(free_vcpus, expected):
    snapshot = create_snapshot(make_host("old", 8), make_host("x", 4), make_host("y", free_vcpus))
    place_instance(snapshot, "a", 3, "old", group=make_group("affinity"))
    place_instance(snapshot, "b", 2, "old", group=make_group("affinity"))
    plan = drain_hosts(snapshot, "old")
    assert get_destinations(plan) == expected
    assert [move.together for move in plan.moves] == [2] * len(expected)
    assert len(plan.stuck) == 2 - len(expected)
    assert all("affinity group g" in unmovable.reason for unmovable in plan.stuck)


def test_part_of_a_rack_affinity_group_moves_within_its_rack():
    snapshot = create_snapshot(
        make_host("old", 8, rack="r"), make_host("near", 3, rack="r"), make_host("far", 4, rack="s")
    )
    place_instance(snapshot, "a", 3, "old", group=make_group("affinity", "rack"))
    place_instance(snapshot, "b", 2, "old", group=make_group("affinity", "rack"))
    plan = drain_hosts(snapshot, "old")
    assert (get_destinations(plan), [unmovable.instance for unmovable in plan.stuck]) == (
        {"a": "near"},
        ["b"],
    )


def create_snapshot_with_adopted_group():
    return create_snapshot(
        make_host("old", 8, make_instance("a", 1, group="g")),
        make_host("big", 64, make_instance("b", 1, group="g")),
        make_host("small", 2),
    )


def test_unknown_policy_is_reported_and_can_be_specified():
    plan = drain_hosts(create_snapshot_with_adopted_group(), "old")
    assert (get_destinations(plan), plan.unknown_policies, plan.moves[0].policy) == (
        {"a": "small"},
        ["g"],
        None,
    )
    assert get_destinations(
        drain_hosts(create_snapshot_with_adopted_group(), "old", policies={"": "soft-affinity"})
    ) == {"a": "big"}
    for policies in ({"g": "anti-affinity", "": "affinity"}, {"": "anti-affinity"}):
        plan = drain_hosts(create_snapshot_with_adopted_group(), "old", policies=policies)
        assert (get_destinations(plan), plan.unknown_policies) == ({"a": "small"}, [])


def test_adopted_instance_inherits_policy_of_other_member():
    snapshot = create_snapshot_with_adopted_group()
    place_instance(snapshot, "c", 1, "small", group=make_group("anti-affinity"))
    plan = drain_hosts(snapshot, "old", policies={"": "affinity"})
    assert "anti-affinity group g" in plan.stuck[0].reason


def test_zones_and_cells():
    hosts = [
        make_host("old", 8, make_instance("a", 1), zone="z", cell="c"),
        make_host("other-zone", 64, zone="y", cell="c"),
        make_host("other-cell", 8, zone="z", cell="d"),
    ]
    assert get_destinations(drain_hosts(create_snapshot(*hosts), "old", keep_zone=False)) == {
        "a": "other-zone"
    }
    assert get_destinations(drain_hosts(create_snapshot(*hosts), "old", allow_cross_cell=True)) == {
        "a": "other-cell"
    }
    for keep_zone, expected in ((None, {"placed": "other-zone"}), (True, {})):
        snapshot = create_snapshot(*hosts)
        place_instance(snapshot, "placed", 1, "old")
        assert get_destinations(drain_hosts(snapshot, "old", keep_zone=keep_zone)) == expected


def test_an_adopted_group_on_one_host_stays_together():
    snapshot = create_snapshot(
        make_host("old", 8, *(make_instance(name, 2, group="g") for name in "ab")),
        make_host("x", 4),
        make_host("y", 3),
    )
    assert get_destinations(drain_hosts(snapshot, "old")) == {"a": "x", "b": "x"}


def test_adopted_instance_requires_traits_of_matching_flavors():
    flavors = [
        {"name": "fast", "resources": {"VCPU": 2, "DISK_GB": 9}, "required_traits": ["SSD"]},
        {"name": "not-here", "resources": {"VCPU": 2}, "required_traits": ["ARM"]},
    ]
    hosts = (
        make_host("old", 8, make_instance("a", 2), make_instance("b", 1), traits=["SSD"]),
        make_host("ssd", 4, traits=["SSD"]),
        make_host("big", 64),
    )
    assert get_destinations(drain_hosts(create_snapshot(*hosts, flavors=flavors), "old")) == {
        "a": "ssd",
        "b": "big",
    }


def test_sequential_moves_do_not_reach_io_limit():
    hosts = make_host("old", 8, make_instance("a", 1), make_instance("b", 1)), make_host("new", 8)
    snapshot = create_snapshot(*hosts, filter_scheduler={"max_io_ops_per_host": 1})
    assert get_destinations(drain_hosts(snapshot, "old")) == {"a": "new", "b": "new"}


@pytest.mark.parametrize("drained", ["a", "b"])
def test_instance_on_two_hosts_is_unmovable_from_either(drained):
    snapshot = create_snapshot(
        make_host("a", 8, make_instance("moving", 1), make_instance("twice", 1)),
        make_host("b", 8, make_instance("twice", 1)),
        make_host("c", 8),
    )
    snapshot.engine.execute(
        "select_destinations",
        convert_value({"instances": ["moving"], "move": True, "force_hosts": ["b"]}, SelectDestinations),
    )
    assert {unmovable.instance: unmovable.reason for unmovable in drain_hosts(snapshot, drained).stuck} == {
        "moving": "it is moving from a to b: finish that move first",
        "twice": "several hosts report it: a, b",
    }


@pytest.mark.parametrize("seed", range(20))
def test_plan_covers_every_instance_without_overcommit(seed):
    random = Random(seed)
    hosts = [
        make_host(
            f"h{host_index}",
            16,
            *(
                make_instance(f"{host_index}-{instance_index}", random.randint(1, 4))
                for instance_index in range(4)
            ),
        )
        for host_index in range(8)
    ]
    plan = drain_hosts(create_snapshot(*hosts), "h0", "h1", "h2")
    used = Counter(
        {
            entry["name"]: sum(instance["resources"]["VCPU"] for instance in entry["instances"])
            for entry in hosts[3:]
        }
    )
    for move in plan.moves:
        used[move.destination] += move.resources["VCPU"]
    assert len(used) == 5
    assert max(used.values()) <= 16
    sizes = {
        instance["id"]: instance["resources"]["VCPU"]
        for entry in hosts[:3]
        for instance in entry["instances"]
    }
    assert sorted(entry.instance for entry in (*plan.moves, *plan.stuck)) == sorted(sizes)
    assert all(sizes[unmovable.instance] > 16 - min(used.values()) for unmovable in plan.stuck)


def test_unlisted_usage_is_reported(fleet_cli_factory):
    output = fleet_cli_factory({"name": "a", "inventory": {"VCPU": {"total": 8, "used": 6}}})(
        "drain", "a"
    ).stdout
    assert "a also has unlisted usage of VCPU=6" in output
    assert output.endswith("No instance is listed on a.\n")


def test_invalid_input_is_rejected(example_cli):
    assert "no host is named 'nope'" in example_cli("drain", "cmp-a01", "nope", status=6).stderr
    assert "'apart' is none of affinity" in example_cli.run_expecting_error(
        "drain", "cmp-a01", "--group-policy", "web=apart"
    )


def test_drain_on_imported_fleet(imported_cli):
    output = imported_cli("drain", "cmp-a01", "cmp-b03").stdout
    assert "policies are unknown, so they stay as close or apart as they are: 1e6c4ad3" in output
    assert output.endswith("3* of 3 instances can leave cmp-a01, cmp-b03.\n")
    assert "  db-01  " in output
    (unmovable,) = imported_cli.run_json("drain", "gpu-a01", status=3)["stuck"]
    assert "lack trait aggregate:gpu=true" in unmovable["reason"]


@pytest.mark.parametrize(
    ("source_fields", "other_fields", "reason", "allows_cold_move"),
    [
        (
            {"traits": ["HW_ARCH_X86_64"]},
            {"labels": {"kubernetes.io/arch": "arm64"}},
            "CPU architecture",
            False,
        ),
        ({"labels": {"cpu_vendor": "GenuineIntel"}}, {"traits": ["HW_CPU_X86_AMD_SVM"]}, "CPU vendor", True),
        ({"traits": ["HW_CPU_X86_AVX2"]}, {"traits": ["HW_CPU_X86_AVX"]}, "CPU features", True),
        ({"hypervisor_version": 9}, {"hypervisor_version": 8}, "older hypervisor", True),
    ],
)
def test_incompatible_host_is_refused_or_used_cold(source_fields, other_fields, reason, allows_cold_move):
    hosts = (
        make_host("old", 8, make_instance("a", 1), **source_fields),
        make_host("other", 64, **other_fields),
    )
    plan = drain_hosts(create_snapshot(*hosts), "old")
    assert reason in plan.stuck[0].reason
    assert (plan.outcome, plan.shortfall, plan.cold_move_possible) == (
        "impossible",
        {"VCPU": 1},
        allows_cold_move,
    )
    plan = drain_hosts(create_snapshot(*hosts), "old", allow_cold=True)
    assert [move.live for move in plan.moves] == [False] * allows_cold_move
    plan = drain_hosts(create_snapshot(*hosts, make_host("same", 2, **source_fields)), "old", allow_cold=True)
    assert [(move.destination, move.live) for move in plan.moves] == [("same", True)]


def test_gpu_instance_keeps_exact_model_on_mixed_host_and_is_marked_cold():
    def make_devices(*models):
        return [{"id": model, "model": model, "memory_mb": 100} for model in models]

    job = make_instance("job", 1, devices=[{"id": "A100", "memory_mb": 100, "cores": 100}])
    snapshot = create_snapshot(
        make_host("old", 8, job, devices=make_devices("A100")),
        make_host("longer-name", 64, devices=make_devices("A100 80GB")),
        make_host("mixed", 8, devices=make_devices("A100 80GB", "T4", "A100")),
    )
    (move,) = drain_hosts(snapshot, "old").moves
    assert (move.destination, move.notes) == ("mixed", ["cold: passthrough devices"])
    assert snapshot.view.get_instance("job").allocations[0].devices[0].id == "A100"


@pytest.mark.parametrize(
    ("pinned_zone", "keep_zone", "expected"), [("z", False, "near"), ("", None, "far"), (None, None, "near")]
)
def test_pinned_zone_is_kept(pinned_zone, keep_zone, expected):
    snapshot = create_snapshot(
        make_host("old", 8, make_instance("a", 1, pinned_zone=pinned_zone), zone="z"),
        make_host("near", 2, zone="z"),
        make_host("far", 64, zone="y"),
    )
    assert get_destinations(drain_hosts(snapshot, "old", keep_zone=keep_zone)) == {"a": expected}


def test_rack_spread_is_required_for_unknown_policy_and_preferred_for_declared_one():
    hosts = (
        make_host("old", 8, make_instance("a", 1, group="g"), rack="r1"),
        make_host("peer", 8, make_instance("b", 1, group="g"), rack="r2"),
        make_host("spare", 64, rack="r2"),
    )
    assert "shares a rack with another member" in drain_hosts(create_snapshot(*hosts), "old").stuck[0].reason
    groups = [make_group("anti-affinity")]
    (move,) = drain_hosts(create_snapshot(*hosts, groups=groups), "old").moves
    assert (move.destination, move.policy, move.notes) == (
        "spare",
        "anti-affinity",
        ["reduces the group's spread"],
    )
    plan = drain_hosts(create_snapshot(*hosts, make_host("third", 2, rack="r3"), groups=groups), "old")
    assert get_destinations(plan) == {"a": "third"}


def create_packing_snapshot(sizes, capacities):
    instances = (
        {"id": f"i{index}", "resources": {"VCPU": vcpus, "MEMORY_MB": memory}}
        for index, (vcpus, memory) in enumerate(sizes)
    )
    targets = (
        make_host(f"t{index}", vcpus, memory_mb=memory) for index, (vcpus, memory) in enumerate(capacities)
    )
    return create_snapshot(make_host("old", 999, *instances, memory_mb=999), *targets)


@pytest.mark.parametrize("seed", range(40))
def test_outcome_and_move_count_match_brute_force(seed):
    random = Random(seed)
    sizes = [(random.randint(2, 7), random.randint(2, 7)) for _ in range(6)]
    capacities = [(random.randint(8, 13), random.randint(8, 13)) for _ in range(3)]
    max_count = max(
        len(sizes) - targets.count(None)
        for targets in product([0, 1, 2, None], repeat=len(sizes))
        if all(
            sum(size[axis] for size, target in zip(sizes, targets, strict=True) if target == index)
            <= capacity[axis]
            for index, capacity in enumerate(capacities)
            for axis in (0, 1)
        )
    )
    plan = drain_hosts(create_packing_snapshot(sizes, capacities), "old")
    assert (len(plan.moves), plan.outcome) == (
        max_count,
        "complete" if max_count == len(sizes) else "impossible",
    )


def test_failure_without_proof_is_not_reported_as_impossible(monkeypatch):
    # The totals suffice and each size fits alone, but no two instances share a host.
    problem = [(6, 1), (6, 1), (5, 1)], [(10, 9), (10, 9)]
    assert drain_hosts(create_packing_snapshot(*problem), "old").outcome == "impossible"
    assert drain_hosts(create_packing_snapshot(*problem), "old", timeout_s=0).outcome == "timeout"
    monkeypatch.setattr(evacuation, "is_solver_installed", lambda: False)
    assert drain_hosts(create_packing_snapshot(*problem), "old").outcome == "unproven"


def test_output_ends_with_shortfall_of_the_lacking_class_only(fleet_cli_factory):
    instance = {"id": "u-1", "name": "db", "project": "shop", "resources": {"VCPU": 2, "MEMORY_MB": 100}}
    runner = fleet_cli_factory(
        make_host("a", 8, instance, memory_mb=100),
        make_host("b", 8, make_instance("x", 1, resources={"MEMORY_MB": 30}), memory_mb=100),
    )
    output = runner("drain", "a", status=3).stdout
    assert "u-1 (db, project shop) cannot leave a" in output
    assert output.endswith("No complete plan exists: that is proved.\nShortfall: MEMORY_MB=30\n")


def test_hosts_are_selected_by_glob_rack_and_zone(fleet_cli_factory):
    runner = fleet_cli_factory(
        make_host("A1", 8, rack="r1", zone="z"),
        make_host("a2", 8, rack="r2", zone="z"),
        make_host("b1", 8, rack="r1"),
    )
    for arguments, expected in (
        (["a*"], ["A1", "a2"]),
        (["--rack", "r1"], ["A1", "b1"]),
        (["--rack", "r1", "--zone", "z"], ["A1"]),
        (["?1", "--zone", "z"], ["A1"]),
    ):
        assert runner.run_json("drain", *arguments)["hosts"] == expected
    assert "no host matches 'c*'" in runner("drain", "c*", status=6).stderr
    assert "no host is in rack 'r9'" in runner("drain", "--rack", "r9", status=6).stderr
    assert "give --rack or --zone" in runner.run_expecting_error("drain")


def test_exclude_matches_id_name_or_project(fleet_cli_factory):
    instances = (
        make_instance("x", 1, name="web-1"),
        make_instance("y", 1, project="lab"),
        make_instance("z", 1),
    )
    runner = fleet_cli_factory(make_host("a", 8, *instances), make_host("b", 8))
    plan = runner.run_json("drain", "a", "--exclude", "web-*", "--exclude", "lab")
    assert ([move["instance"] for move in plan["moves"]], plan["excluded"]) == (["z"], ["x", "y"])
    assert "no instance has the id, name or project 'lob'" in runner.run_expecting_error(
        "drain", "a", "--exclude", "lob"
    )
