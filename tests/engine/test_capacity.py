"""`capacity` is the size of the largest request that succeeds, also where constraints interact."""

from random import Random

import pytest

from steelyard import NoValidHost
from steelyard.engine.operations import capacity
from tests.engine.fleets import InMemoryFleet, build_host, build_pool

VM = {"resources": {"VCPU": 1, "DISK_GB": 10}}
CPU = {"resources": {"VCPU": 1}}


def build_exclusion_tags(condition):
    return [{"name": "busy", "default": "exclude", "when": condition}]


def build_count_policy_config(condition):
    return {
        "tags": [{"name": "only_a", "members": ["a"]}],
        "policies": [{"name": "p", "tag": "only_a", "strategy": "require", "when": condition}],
    }


FLEETS = {
    "a host with two pools uses capacity that another needs": (
        [build_host("a", 7), build_host("b", 2)],
        {"pools": [build_pool("shared", 40, "a", "b"), build_pool("own", 30, "a")]}
        | {"tags": [{"name": "fast", "kind": "storage", "default": "prefer", "members": ["shared"]}]},
        VM,
    ),
    "pools overlap in a chain": (
        [build_host("a", 2), build_host("b", 8)],
        {
            "pools": [
                build_pool("ab", 30, "a", "b"),
                build_pool("just_a", 20, "a"),
                build_pool("just_b", 10, "b"),
            ]
        },
        VM,
    ),
    "a tag reads the free capacity of a shared pool": (
        [build_host("a"), build_host("b")],
        {
            "pools": [build_pool("ceph", 100, "a", "b")],
            "tags": build_exclusion_tags("host.free_disk_gb < 65"),
        },
        VM,
    ),
    "a tag reads the free capacity of a pool that a volume takes": (
        [build_host("a")],
        {"pools": [build_pool("ceph", 100, "a")], "tags": build_exclusion_tags("host.free_disk_gb < 65")},
        CPU | {"pools": [{"kind": "storage", "resources": {"DISK_GB": 10}}]},
    ),
    "a rack limit overlaps pools of different sizes": (
        [build_host("a", rack="r"), build_host("b", rack="r")],
        {"pools": [build_pool("small", 10, "a"), build_pool("large", 100, "b")]},
        VM | {"group": {"name": "g", "policy": "anti-affinity", "scope": "rack", "max_members": 3}},
    ),
    "a tag follows usage": (
        [build_host("a"), build_host("b")],
        {"tags": build_exclusion_tags("host.free_cpu_count < 4")},
        CPU,
    ),
    "large requests are confined": (
        [build_host("a", 3), build_host("b", 3)],
        build_count_policy_config("request.count > 4"),
        CPU,
    ),
    "small requests are confined": (
        [build_host("a", 3), build_host("b", 3)],
        build_count_policy_config("request.count < 5"),
        CPU,
    ),
    "one size is confined": (
        [build_host("a", 3), build_host("b", 3)],
        build_count_policy_config("request.count == 6"),
        CPU,
    ),
}


def find_max_request_size(fleet, request):
    for size in range(20, 0, -1):
        try:
            return len(fleet.place_instances(*map(str, range(size)), dry_run=True, **request))
        except NoValidHost:
            continue
    return 0


@pytest.mark.parametrize(("hosts", "config", "ask"), FLEETS.values(), ids=FLEETS)
def test_capacity_equals_largest_successful_request(hosts, config, ask):
    # One weigher alone makes no ties here, so no random choice decides how much fits.
    fleet = InMemoryFleet(*hosts, **config, filter_scheduler={"weight_classes": ["cpu"]})
    assert fleet.call_method("capacity", **ask)["count"] == find_max_request_size(fleet, ask) > 0


def test_affinity_request_selects_rack_with_enough_combined_pool_capacity():
    hosts, config, ask = FLEETS["a rack limit overlaps pools of different sizes"]
    affinity_ask = ask | {"group": {"name": "g", "policy": "affinity", "scope": "rack"}}
    assert len(InMemoryFleet(*hosts, **config).place_instances(*"123456789", **affinity_ask)) == 9


def query_capacity(fleet, ask):
    result = fleet.call_method("capacity", **ask)
    return result["count"], result["is_lower_bound"]


def build_overlapping_fleet(scale):
    pools = [build_pool("shared", 30 * scale, "a", "b"), build_pool("local", 20 * scale, "a")]
    return InMemoryFleet(build_host("a", 2 * scale), build_host("b", 3 * scale), pools=pools)


def test_capacity_with_overlapping_pools_is_what_placement_achieves():
    fleet = build_overlapping_fleet(100)
    assert query_capacity(fleet, VM) == (450, False)
    assert len(fleet.place_instances(*map(str, range(450)), dry_run=True, **VM)) == 450
    with pytest.raises(NoValidHost):
        fleet.place_instances(*map(str, range(455)), **VM)


def test_capacity_too_large_to_simulate_is_a_lower_bound():
    assert query_capacity(build_overlapping_fleet(1_000), VM) == (3_000, True)


def test_capacity_with_nested_pools_is_exact_at_any_size():
    networks = [
        {"name": name, "kind": "network", "hosts": [name], "inventory": {"IPV4_ADDRESS": {"total": total}}}
        for name, total in (("a", 2_500), ("b", 9_000))
    ]
    fleet = InMemoryFleet(
        build_host("a", 8_000),
        build_host("b", 8_000),
        pools=[build_pool("ceph", 90_000, "a", "b"), *networks],
    )
    ask = VM | {"pools": [{"kind": "network", "resources": {"IPV4_ADDRESS": 1}}]}
    assert query_capacity(fleet, ask) == (9_000, False)


@pytest.mark.parametrize("max_simulated_count", [0, 100], ids=["counted", "simulated"])
def test_request_of_the_reported_size_succeeds_on_random_pools(monkeypatch, max_simulated_count):
    monkeypatch.setattr(capacity, "_MAX_SIMULATED_INSTANCES", max_simulated_count)
    random, lower_bound_count = Random(1), 0
    for seed in range(150):
        names = "abcd"
        hosts = [build_host(name, random.randint(1, 6), rack=random.choice("xy")) for name in names]
        pools = [
            build_pool(f"p{index}", random.randint(10, 120), *random.sample(names, random.randint(1, 4)))
            | {"on_request": random.random() < 0.3}
            for index in range(random.randint(1, 3))
        ]
        entries = [{"kind": "storage", "resources": {"DISK_GB": random.choice([5, 15])}}] * random.randrange(
            3
        )
        ask = VM | {"pools": entries}
        if policy := random.choice([None, None, "anti-affinity", "affinity"]):
            ask["group"] = {"name": "g", "policy": policy, "scope": "rack", "max_members": 4}
        fleet = InMemoryFleet(*hosts, seed=seed, pools=pools)
        count, is_lower_bound = query_capacity(fleet, ask)
        lower_bound_count += is_lower_bound
        if count:
            assert len(fleet.place_instances(*map(str, range(count)), dry_run=True, **ask)) == count
        if not is_lower_bound and not max_simulated_count:
            with pytest.raises(NoValidHost):
                fleet.place_instances(*map(str, range(count + 1)), **ask)
    assert 0 < lower_bound_count < 100
