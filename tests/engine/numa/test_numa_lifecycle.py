"""NUMA claims through reports, retries and moves, and what rejections and `explain` say."""

import pytest

import steelyard
from steelyard.engine.api import HostTopology, build_guest_topology, fit_topology
from steelyard.messages.numa import NumaNode, NumaRequest
from tests.engine.fleets import InMemoryFleet
from tests.engine.numa.hosts import GIB_PAGES, build_node, build_numa_host

PINNED = {"PCPU": 2, "MEMORY_MB": 1024}
ONE_NODE_HOST = build_numa_host("a", build_node(0, dedicated=3))
HUGE_PAGE_HOST = build_numa_host("a", build_node(0, shared=4, memory_mb={"4": 4096, GIB_PAGES: 4096}))


def select_instance(fleet, name, **params):
    return fleet.call_method("select_destinations", instances=[name], **params)["selections"][0]


def get_pins(fleet, host="a"):
    return [
        cpu for node in fleet.call_method("get_host", name=host)["numa_nodes"] for cpu in node["pinned_cpus"]
    ]


def report_instance(fleet, host, name, **fields):
    fleet.call_method("report_host", **host, instances=[{"id": name, **fields}])


def test_prefer_takes_whole_cores_and_fills_split_cores_first():
    fleet = InMemoryFleet(ONE_NODE_HOST)
    pins = [
        select_instance(fleet, f"i{count}", resources={"PCPU": count})["numa"][0]["pinned_cpus"]
        for count in (1, 2, 3)
    ]
    assert pins == [[0], [2, 3], [1, 4, 5]]


def test_report_keeps_omitted_pins_and_replaces_reported_ones():
    fleet = InMemoryFleet(ONE_NODE_HOST)
    select_instance(fleet, "x", resources=PINNED)
    for fields in ({}, {"numa": [{"node": 0, "resources": PINNED}]}):
        report_instance(fleet, ONE_NODE_HOST, "x", resources=PINNED, **fields)
        assert get_pins(fleet) == [0, 1]
    report_instance(fleet, ONE_NODE_HOST, "x", resources=PINNED, numa=[{"node": 0, "pinned_cpus": [5, 4]}])
    assert get_pins(fleet) == [4, 5]
    assert fleet.call_method("get_host", name="a")["numa_nodes"][0]["used"] == PINNED | {"VCPU": 0}


def test_cpu_that_two_instances_report_is_free_only_after_both_leave():
    fleet = InMemoryFleet(ONE_NODE_HOST)
    instances = [
        {"id": name, "resources": {"PCPU": 1}, "numa": [{"node": 0, "pinned_cpus": [2]}]} for name in "xy"
    ]
    for count, expected in ((2, [2]), (1, [2]), (0, [])):
        fleet.call_method("report_host", **ONE_NODE_HOST, instances=instances[:count])
        assert get_pins(fleet) == expected


def test_unknown_pins_block_only_pcpu_requests():
    fleet = InMemoryFleet(ONE_NODE_HOST)
    report_instance(fleet, ONE_NODE_HOST, "x", resources={"PCPU": 1})
    with pytest.raises(steelyard.NoValidHost, match="1 holds PCPU with unknown pins"):
        select_instance(fleet, "y", resources=PINNED)
    assert select_instance(fleet, "y", resources={"VCPU": 1}, numa={})["host"] == "a"


def test_retry_returns_same_pins_and_other_topology_conflicts():
    fleet, request = InMemoryFleet(ONE_NODE_HOST), {"resources": PINNED, "numa": {"isolate_emulator": True}}
    selection = select_instance(fleet, "x", **request)
    assert selection["resources"]["PCPU"] == 3
    assert selection["numa"][0]["emulator_cpu"] == 2
    assert select_instance(fleet, "x", **request)["numa"] == selection["numa"]
    for change in ({"numa": {}}, {"resources": PINNED | {"PCPU": 3}}):
        with pytest.raises(steelyard.Conflict):
            select_instance(fleet, "x", **request | change)


def test_move_assigns_nodes_again_and_counts_emulator_once():
    fleet = InMemoryFleet(build_numa_host("a"), build_numa_host("b", build_node(2), build_node(3)))
    select_instance(
        fleet, "x", resources={"PCPU": 4}, numa={"nodes": 2, "isolate_emulator": True}, force_hosts=["a"]
    )
    moved = select_instance(fleet, "x", move=True)
    assert (moved["resources"], get_pins(fleet, "b")) == ({"PCPU": 5}, [200, 201, 202, 300, 301])
    assert len(get_pins(fleet)) == 5
    fleet.call_method("finish_move", instance="x", keep="destination")
    assert get_pins(fleet) == []
    assert select_instance(fleet, "x", move=True)["resources"] == {"PCPU": 5}


def test_move_of_adopted_instance_keeps_its_reported_topology():
    nodes = [build_node(index, memory_mb={"4": 8192, "2048": 4096}) for index in range(2)]
    source = build_numa_host("a", *nodes)
    fleet = InMemoryFleet(source, build_numa_host("b", *nodes))
    uses = [
        {"node": 0, "resources": {"PCPU": 1, "MEMORY_MB": 1024}, "page_size_kb": 2048, "pinned_cpus": [0]},
        {
            "node": 1,
            "resources": {"PCPU": 2, "MEMORY_MB": 2048},
            "page_size_kb": 2048,
            "pinned_cpus": [100, 101],
        },
    ]
    report_instance(fleet, source, "x", resources={"PCPU": 3, "MEMORY_MB": 3072}, numa=uses)
    assert select_instance(fleet, "x", move=True)["numa"] == [use | {"emulator_cpu": None} for use in uses]


def test_resize_in_place_reuses_own_cpus_and_holds_both_sets():
    fleet = InMemoryFleet(ONE_NODE_HOST)
    uses = [{"node": 0, "resources": {"PCPU": 4}, "pinned_cpus": [2, 3, 4, 5]}]
    report_instance(fleet, ONE_NODE_HOST, "x", resources={"PCPU": 4}, numa=uses)
    assert select_instance(fleet, "x", move=True, allow_same_host=True, resources={"PCPU": 6}, dry_run=True)
    resized = select_instance(fleet, "x", move=True, allow_same_host=True, resources={"PCPU": 2})
    assert get_pins(fleet) == sorted({2, 3, 4, 5, *resized["numa"][0]["pinned_cpus"]})
    fleet.call_method("finish_move", instance="x", keep="destination")
    assert get_pins(fleet) == resized["numa"][0]["pinned_cpus"]


def test_stale_report_after_resize_does_not_free_the_new_pins():
    fleet = InMemoryFleet(ONE_NODE_HOST)
    old = {"resources": {"PCPU": 2}, "numa": [{"node": 0, "resources": {"PCPU": 2}, "pinned_cpus": [4, 5]}]}
    report_instance(fleet, ONE_NODE_HOST, "x", **old)
    resized = select_instance(fleet, "x", move=True, allow_same_host=True, resources={"PCPU": 4})
    fleet.call_method("finish_move", instance="x", keep="destination")
    report_instance(fleet, ONE_NODE_HOST, "x", **old)
    assert get_pins(fleet) == sorted({4, 5, *resized["numa"][0]["pinned_cpus"]})
    report_instance(fleet, ONE_NODE_HOST, "x", resources={"PCPU": 4}, numa=resized["numa"])
    assert get_pins(fleet) == resized["numa"][0]["pinned_cpus"]


def test_resize_into_huge_pages_holds_the_small_pages_until_finished():
    fleet, plain = InMemoryFleet(HUGE_PAGE_HOST), {"resources": {"VCPU": 1, "MEMORY_MB": 4096}}
    select_instance(fleet, "x", **plain)
    select_instance(fleet, "x", move=True, allow_same_host=True, numa={"page_size": "large"})
    assert fleet.call_method("capacity", **plain)["count"] == 0
    fleet.call_method("finish_move", instance="x", keep="destination")
    assert fleet.call_method("capacity", **plain)["count"] == 1


def test_plain_resize_in_place_reuses_own_small_pages():
    fleet = InMemoryFleet(HUGE_PAGE_HOST)
    select_instance(fleet, "x", resources={"VCPU": 1, "MEMORY_MB": 3072})
    with pytest.raises(steelyard.NoValidHost, match="small pages"):
        select_instance(fleet, "x", move=True, allow_same_host=True, resources={"MEMORY_MB": 4097})
    assert (
        select_instance(fleet, "x", move=True, allow_same_host=True, resources={"MEMORY_MB": 4096})["host"]
        == "a"
    )


@pytest.mark.parametrize(
    ("resources", "numa", "resource", "text"),
    [
        ({"PCPU": 5}, {}, "PCPU", "on a, node 0 has 4 of 5 PCPU; node 1 has 4 of 5 PCPU"),
        ({"VCPU": 3}, {}, "VCPU", "node 0 has 2 of 3 VCPU"),
        ({"MEMORY_MB": 9000}, {}, "MEMORY_MB", "node 1 has 8,192 of 9,000 MB in 4 KiB pages"),
        ({"MEMORY_MB": 1024}, {"page_size": "large"}, "MEMORY_MB", "node 0 has no large pages"),
        ({"VCPU": 1, "PGPU": 2}, {}, "PGPU", "node 0 has 1 of 2 PGPU"),
        ({"VCPU": 3}, {"nodes": 3}, None, "fewer than 3 NUMA nodes"),
    ],
)
def test_rejection_names_node_and_lacking_class(resources, numa, resource, text):
    fleet = InMemoryFleet(
        build_numa_host("a", *(build_node(index, resources={"PGPU": 1}) for index in range(2)))
    )
    with pytest.raises(steelyard.NoValidHost, match=text) as exc_info:
        select_instance(fleet, "x", resources=resources, numa=numa)
    (rejection,) = exc_info.value.data["rejections"]
    assert (rejection["kind"], rejection.get("resource")) == ("numa", resource)


def test_explain_shows_what_would_be_claimed():
    devices = [{"id": "g0", "memory_mb": 1000, "numa": 1}]
    fleet, request = (
        InMemoryFleet(build_numa_host("a", devices=devices)),
        {"resources": PINNED, "devices": [{}]},
    )
    (ranked,) = fleet.call_method("explain", instances=["x"], **request)["ranked"]
    assert ranked["numa"] == select_instance(fleet, "x", **request)["numa"]
    assert ranked["numa"][0]["node"] == 1
    assert fleet.call_method("list_claims")["claims"][0]["numa"] == ranked["numa"]


@pytest.mark.parametrize(
    ("numa", "text"),
    [
        ({"nodes": [{"PCPU": 1}]}, "1 PCPU in all, but resources has 2"),
        ({"nodes": [{"PCPU": 2, "VCPU": 1}]}, "1 VCPU in all, but resources has 0"),
        ({"nodes": 9}, "numa.nodes"),
        ({"page_size": "huge"}, "numa.page_size"),
    ],
)
def test_invalid_topology_is_named(numa, text):
    with pytest.raises(steelyard.InvalidRequest, match=text):
        select_instance(InMemoryFleet(ONE_NODE_HOST), "x", resources={"PCPU": 2}, numa=numa)


def test_report_that_lists_a_cpu_twice_is_rejected():
    with pytest.raises(steelyard.InvalidRequest, match="CPU 4 is listed twice"):
        InMemoryFleet(build_numa_host("a", build_node(0), build_node(0) | {"id": 1}))


@pytest.mark.parametrize(("vf_count", "fits"), [(8, True), (9, False)])
def test_search_on_largest_host_is_pruned(vf_count, fits):
    nodes = [
        NumaNode(index, dedicated_cpus=(index,), resources={"VF": int(index >= 50)}) for index in range(64)
    ]
    steps = []
    guest = build_guest_topology({"PCPU": 8, "VF": vf_count}, NumaRequest(8))
    uses = fit_topology(HostTopology(nodes), guest, check_deadline=lambda: steps.append(1))
    assert (uses is not None) == fits
    assert len(steps) < 5_000
