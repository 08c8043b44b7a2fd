"""Random NUMA fleets and requests, compared with a brute-force reference."""

from collections import Counter
from random import Random

import pytest

import steelyard
from tests.engine.fleets import InMemoryFleet
from tests.engine.numa.hosts import GIB_PAGES, build_node, build_numa_host
from tests.engine.numa.reference import VF, ReferenceHost


def generate_host(rng, name):
    has_huge_pages, has_vfs, threads = rng.random() < 0.6, rng.random() < 0.5, rng.choice([1, 2, 2, 2, 4])
    nodes = []
    for node_id in range(rng.choice([1, 2, 2, 3, 4])):
        memory_mb = {"4": rng.choice([2048, 4096, 16384])}
        memory_mb |= {
            size: rng.choice([2048, 8192])
            for size in ("2048", GIB_PAGES)
            if has_huge_pages and rng.random() < 0.6
        }
        node = build_node(
            node_id,
            shared=rng.randint(0, 3),
            dedicated=rng.randint(0, 5),
            threads=threads,
            memory_mb=memory_mb,
            resources={VF: rng.randint(0, 4)} if has_vfs else None,
        )
        if node["dedicated_cpus"] and rng.random() < 0.3:
            node["dedicated_cpus"].pop(0)
        nodes.append(node)
    devices = [
        {"id": f"g{index}", "memory_mb": 1000, "numa": rng.choice([None, *range(len(nodes))])}
        for index in range(rng.choice([0, 2, 4]))
    ]
    report = build_numa_host(
        name, *nodes, vcpu_ratio=rng.choice([1, 2.5]), memory_ratio=rng.choice([1, 1.5]), devices=devices
    )
    report["inventory"].setdefault(VF, {"total": rng.choice([0, 4])})
    return report | {"numa_nodes": []} if rng.random() < 0.1 else report


def generate_request(rng):
    cpu_classes = rng.choice([["VCPU"], ["PCPU"], ["PCPU"], ["VCPU", "PCPU"]])
    parts = [
        {name: rng.randint(1, 3) for name in cpu_classes}
        | {"MEMORY_MB": rng.choice([512, 1024, 1025, 2048, 3072])}
        for _ in range(rng.choice([1, 1, 2, 2, 3]))
    ]
    numa = {"nodes": parts}
    if rng.random() < 0.7:
        parts, numa = parts[:1] * len(parts), {"nodes": len(parts)}
    for key, values, probability in (
        ("page_size", ["small", "large", "any", "any", 2048], 0.5),
        ("thread_policy", ["require"], 0.25),
        ("isolate_emulator", [True], 0.15),
        ("local_devices", ["preferred"], 0.3),
    ):
        if rng.random() < probability:
            numa[key] = rng.choice(values)
    request = {"resources": dict(sum(map(Counter, parts), Counter())) | {VF: rng.choice([0, 0, 0, 1, 3])}}
    if rng.random() < 0.15:
        request["devices"] = [{"count": rng.randint(1, 2)}]
    return request | {"numa": numa} if rng.random() < 0.8 else request


def create_fleet(rng, host_count):
    reports = [generate_host(rng, f"h{index}") for index in range(host_count)]
    return InMemoryFleet(*reports), {report["name"]: ReferenceHost(report) for report in reports}


@pytest.mark.parametrize(("seed", "host_count"), [*((seed, 5) for seed in range(8)), (8, 60), (9, 60)])
def test_valid_hosts_and_selections_match_reference(seed, host_count):
    rng, outcomes = Random(seed), Counter()
    fleet, hosts = create_fleet(rng, host_count)
    for step in range(150):
        request, name = generate_request(rng), f"i{step}"
        explanation = fleet.call_method("explain", instances=[name], **request)
        expected = {host_name for host_name, host in hosts.items() if host.accepts_request(request)}
        assert {entry["host"] for entry in explanation["ranked"]} == expected, request
        assert sum(explanation["rejected"].values()) == host_count - len(expected)
        outcomes.update(valid=len(expected), rejected=host_count - len(expected))
        if expected:
            (selection,) = fleet.call_method("select_destinations", instances=[name], **request)["selections"]
            hosts[selection["host"]].verify_selection(request, selection)
            hosts[selection["host"]].selections[name] = selection
        host = rng.choice(list(hosts.values()))
        if host.selections and rng.random() < 0.6:
            fleet.call_method(
                "release", instances=[host.selections.pop(rng.choice(list(host.selections)))["instance"]]
            )
        else:
            fleet.call_method("report_host", **host.report | {"labels": {"step": str(step)}})
    assert min(outcomes.values()) > 30


@pytest.mark.parametrize("seed", range(6))
def test_capacity_is_the_largest_request_that_succeeds(seed):
    rng, total_count = Random(seed), 0
    fleet, _ = create_fleet(rng, 8)
    for step in range(60):
        request = generate_request(rng)
        count = fleet.call_method("capacity", **request)["count"]
        names = [f"i{step}-{index}" for index in range(count + 1)]
        with pytest.raises(steelyard.NoValidHost):
            fleet.place_instances(*names, dry_run=True, **request)
        if count:
            fleet.place_instances(*names[1:], dry_run=True, **request)
            if step % 4 == 0:
                fleet.place_instances(names[0], **request)
        total_count += count
    assert total_count > 50
