"""`scheduler.packing: defrag`: what it learns, what it prefers, and what outweighs it."""

from itertools import count
from random import Random

import numpy as np
import pytest

from steelyard.engine.api import Engine, SelectionConstraints
from steelyard.engine.resources.packing import costs as packing_costs
from steelyard.engine.resources.packing import kernel
from steelyard.messages.codec import convert_value
from steelyard.messages.placing import Ask, Explain
from steelyard.messages.reports import HostReport
from steelyard.util.jit import compile_functions
from steelyard.util.pointers import get_address
from tests.benchmarks.vm_packing import Event, Fleet, list_minimal_hosts, measure_refusals
from tests.engine.fleets import InMemoryFleet, build_host, build_pool
from tests.engine.numa.hosts import build_node, build_numa_host

DEFRAG = {"packing": "defrag"}
NAMES = map("i{}".format, count())


def build_sample_host(cpus, instance_count=4):
    """Return a full host whose instances teach the size `cpus`."""
    instances = [{"id": next(NAMES), "resources": {"VCPU": cpus}} for _ in range(instance_count)]
    return build_host("sample", cpus * instance_count, instances=instances)


def build_partly_used_host(name, free_cpus, **fields):
    return {"name": name, "inventory": {"VCPU": {"total": 32, "used": 32 - free_cpus}}, **fields}


def preview_host(fleet, cpus=2, **params):
    return fleet.place_instances("x", **{"resources": {"VCPU": cpus}, "dry_run": True} | params)[0]


def explain_weights(fleet, **params):
    return fleet.call_method("explain", instances=["x"], resources={"VCPU": 2}, **params)["ranked"]


def test_keeps_the_gap_that_fits_the_common_size_and_follows_a_change():
    hosts = build_partly_used_host("eight", 8), build_partly_used_host("ten", 10)
    fleet = InMemoryFleet(*hosts, build_sample_host(8), scheduler=DEFRAG)
    assert preview_host(fleet) == "ten"
    assert explain_weights(fleet)[0]["notes"] == ["keeps its capacity for 8 VCPU"]
    fleet.call_method("report_host", **build_sample_host(5))
    assert preview_host(fleet) == "eight"


def test_note_names_flavors_and_lists_the_amounts_of_other_sizes():
    small, large = {"VCPU": 4, "MEMORY_MB": 1024}, {"DISK_GB": 10, "MEMORY_MB": 2048, "VCPU": 8}
    inventory = {"VCPU": {"total": 23}, "MEMORY_MB": {"total": 8192}, "DISK_GB": {"total": 100}}
    instances = [{"id": next(NAMES), "resources": resources} for resources in (small, large)]
    flavors = [{"name": "small", "resources": small}, {"name": "gpu", "resources": large, "devices": [{}]}]
    fleet = InMemoryFleet(
        {"name": "a", "inventory": inventory, "instances": instances}, scheduler=DEFRAG, flavors=flavors
    )
    expected = "keeps its capacity for 8 VCPU, 2,048 MEMORY_MB, 10 DISK_GB; small"
    assert explain_weights(fleet)[0]["notes"] == [expected]


def test_is_off_by_default_and_learns_existing_instances_when_enabled():
    hosts = [build_partly_used_host(f"free{cpus}", cpus) for cpus in (8, 10, 32)]
    fleet = InMemoryFleet(*hosts, build_sample_host(8))
    assert "fragmentation" not in explain_weights(fleet)[0]["weights"]
    assert preview_host(fleet) == "free32"
    fleet.call_method("set_config", config={"scheduler": DEFRAG})
    assert preview_host(fleet) == "free10"


def test_new_worker_ranks_as_the_one_that_placed_the_instances():
    rng, engine = Random(1), Engine(1)
    engine.advance_time(1.0)
    engine.set_external_config({"scheduler": DEFRAG})
    for index in range(20):
        engine.execute(
            "report_host", convert_value(build_host(f"h{index}", rng.randrange(16, 64)), HostReport)
        )
    for _ in range(60):
        request = Explain(instances=(next(NAMES),), resources={"VCPU": rng.choice([1, 3, 8, 12])})
        engine.execute("select_destinations", request)
    engine.fleet.size_histogram.invalidate_prices()
    request = Explain(instances=("x",), resources={"VCPU": 2})
    expected, actual = (
        {host.host: host.weight for host in worker.execute("explain", request).ranked}
        for worker in (engine, Engine.from_records(engine.fleet.records, 1.0))
    )
    assert actual == pytest.approx(expected)
    assert len(set(expected.values())) > 5


def test_class_that_a_pool_serves_does_not_hide_a_gap():
    hosts = build_partly_used_host("eight", 8), build_partly_used_host("ten", 10), build_host("sample", 32)
    fleet = InMemoryFleet(
        *hosts, scheduler=DEFRAG, pools=[build_pool("ceph", 10_000, "eight", "ten", "sample")]
    )
    fleet.place_instances(*"abcd", resources={"VCPU": 8, "DISK_GB": 100}, force_hosts=["sample"])
    assert preview_host(fleet, resources={"VCPU": 2, "DISK_GB": 10}) == "ten"


def test_keeps_the_numa_node_that_fits_the_common_size():
    nodes = build_node(0, dedicated=4), build_node(1, dedicated=5), build_node(2, dedicated=8)
    fleet = InMemoryFleet(build_numa_host("sample", nodes[0]), build_numa_host("a", *nodes), scheduler=DEFRAG)
    fleet.place_instances("large", resources={"PCPU": 8}, force_hosts=["sample"])
    (selection,) = fleet.call_method("select_destinations", instances=["x"], resources={"PCPU": 2})[
        "selections"
    ]
    assert selection["numa"][0]["node"] == 1


def test_instance_without_devices_stays_off_a_host_with_free_devices():
    gpu_host = build_partly_used_host("gpu", 10, devices=[{"id": "g0", "memory_mb": 1000}])
    fleet = InMemoryFleet(gpu_host, build_partly_used_host("cpu", 8), build_sample_host(8), scheduler=DEFRAG)
    assert preview_host(fleet) == "cpu"


@pytest.mark.parametrize("devices", [None, [{"memory_mb": 1}]])
@pytest.mark.parametrize("scope", ["host", "rack"])
def test_never_outweighs_a_large_soft_group(scope, devices):
    member_counts = {"most": 40, "few": 2, "fewest": 1}
    hosts = [
        build_host(
            name,
            100,
            rack="r1" if name == "most" else "r2",
            devices=[{"id": "g0", "memory_mb": 1000}],
            instances=[
                {"id": next(NAMES), "resources": {"VCPU": 1}, "group": "g"} for _ in range(member_count)
            ],
        )
        for name, member_count in member_counts.items()
    ]
    hosts[1]["instances"].append(
        {"id": "big", "resources": {"VCPU": 90}, "devices": [{"id": "g0", "memory_mb": 900}]}
    )
    fleet = InMemoryFleet(
        *hosts, scheduler=DEFRAG, filter_scheduler={"weight_classes": ["soft_anti_affinity"]}
    )
    assert preview_host(fleet, devices=devices) == "few"
    group = {"name": "g", "policy": "soft-anti-affinity", "scope": scope}
    assert preview_host(fleet, devices=devices, group=group) == "fewest"


def test_external_hosts_learn_from_selections():
    engine = Engine(1)
    engine.advance_time(1.0)
    engine.set_external_config({"scheduler": DEFRAG})
    for cpus in (8, 10):
        engine.set_external_host(convert_value(build_partly_used_host(f"free{cpus}", cpus), HostReport), cpus)
    best_hosts = [
        engine.select_hosts(Ask(resources={"VCPU": cpus}), SelectionConstraints()).best_host
        for cpus in (2, 8, 2)
    ]
    assert (best_hosts[0], best_hosts[2]) == (8, 10)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_cost_adds_lost_fits_stranded_capacity_and_best_fit(is_compiled):
    # One size of 4 CPUs at price 0.25, and a request for 1 CPU and 2 GiB that pays 8 for each unit of value.
    sizes, request = np.array([[0.25, 0, 0, 0, 0, 0, 4, 0]]), np.array([8.0, 0, 0, 0, 0, 0, 1, 2])
    free_cpus, free_gib, capacity = np.array([4.0, 5.0]), np.array([8.0, 2.0]), np.array([8.0, 8.0])
    classes = np.array([[get_address(free), get_address(capacity), 0, 16] for free in (free_cpus, free_gib)])
    fill_costs, costs = kernel.fill_costs, np.empty((1, 2))
    if is_compiled:
        compile_functions()
        fill_costs = packing_costs._FILL_COSTS.call
    fill_costs(sizes, request, classes, np.arange(2), np.empty((0, 0, 4)), costs)
    lost_fits = np.array([1 - 0.65 * 0.75**2, 0.65 * 0.25**2])
    # CPUs are the first host's scarcest class, and memory is the second's. Each is half of the largest host.
    newly_stranded = np.array([-1 / 16, 1 / 16]) / 2
    best_fit = 0.6 * np.sqrt(np.array([4, 2]) / 16)
    assert costs[0] == pytest.approx(8 * (0.25 * lost_fits + newly_stranded) + best_fit)


def test_request_goes_where_it_uses_the_class_that_would_be_stranded():
    hosts = [
        {
            "name": name,
            "inventory": {"VCPU": {"total": 32, "used": cpus}, "MEMORY_MB": {"total": 32, "used": memory}},
        }
        for name, cpus, memory in (("free-cpus", 8, 20), ("free-memory", 20, 8))
    ]
    fleet = InMemoryFleet(*hosts, scheduler=DEFRAG)
    assert preview_host(fleet, resources={"VCPU": 6, "MEMORY_MB": 1}) == "free-cpus"
    assert preview_host(fleet, resources={"VCPU": 1, "MEMORY_MB": 6}) == "free-memory"


@pytest.mark.parametrize("split_mb", [None, 65_536])
def test_refuses_less_than_spreading_and_packing_under_churn(split_mb):
    rng, events = Random(1), []
    sizes = [(1, 2048)] * 8 + [(2, 4096)] * 4 + [(4, 8192), (8, 16_384), (8, 57_344), (24, 98_304)]
    for index in range(2_500):
        size = rng.choice(sizes)
        events += [
            Event(index, True, index, size),
            Event(index + 1 + rng.expovariate(1 / 250), False, index, size),
        ]
    events.sort()
    hosts = list_minimal_hosts(events, [(48, 131_072)])
    fleet = Fleet(hosts[: len(hosts) * 19 // 20], split_mb)
    spread, pack, defrag = (
        measure_refusals(events, fleet, policy) for policy in ("spread", "pack", "defrag")
    )
    assert defrag < min(spread, pack)
