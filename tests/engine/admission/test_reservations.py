"""Reservations where they meet devices, pools, NUMA nodes, moves and time."""

import msgspec
import pytest

from steelyard import Forbidden, NoValidHost
from steelyard.engine.api import Engine
from steelyard.messages.admin import ExportState, Nothing
from tests.engine.fleets import InMemoryFleet, build_host, build_huge_page_host, build_pool

DEVICES = [{"id": name, "memory_mb": 1_000} for name in ("g0", "g1")]
CPU = {"resources": {"VCPU": 4}, "project": "p"}


def create_reservation(fleet, count=1, **fields):
    return fleet.call_method("create_reservation", **{"name": "r", "count": count} | fields)


def select_one(fleet, name, **fields):
    return fleet.call_method("select_destinations", instances=[name], **fields)["selections"][0]


def get_reservation(fleet):
    (view,) = fleet.call_method("list_reservations")["reservations"]
    return view


def test_instances_use_the_device_of_the_block():
    fleet = InMemoryFleet(build_host("a", devices=DEVICES), devices={"policy": "spread"})
    create_reservation(fleet, resources={}, project="p", devices=[{"ids": ["g1"]}])
    share = {"resources": {"VCPU": 1}, "project": "p", "devices": [{"memory_mb": 500}]}
    assert fleet.call_method("capacity", **share, reservation="r")["count"] == 2
    assert [select_one(fleet, name, **share, reservation="r")["devices"][0]["id"] for name in "xy"] == [
        "g1",
        "g1",
    ]
    with pytest.raises(NoValidHost, match="1 lacks unused capacity for it in reservation r"):
        select_one(fleet, "z", **share, reservation="r")
    assert select_one(fleet, "z", **share)["devices"][0]["id"] == "g0"
    fleet.call_method("release", instances=["x", "y"])
    assert (
        select_one(fleet, "whole", **share | {"devices": [{}]}, reservation="r")["devices"][0]["id"] == "g1"
    )


def test_block_without_cores_is_usable_after_other_instances_take_every_core():
    fleet = InMemoryFleet(build_host("a", devices=DEVICES[:1]))
    create_reservation(fleet, count=2, resources={}, project="p", devices=[{"memory_mb": 200}])
    for name in "xy":
        select_one(fleet, name, resources={}, devices=[{"memory_mb": 100, "cores": 50}])
    member = {"resources": {}, "project": "p", "reservation": "r"}
    for cores in (1, 2):
        with pytest.raises(NoValidHost):
            select_one(fleet, "z", **member, devices=[{"memory_mb": 200, "cores": cores}])
    assert fleet.call_method("capacity", **member, devices=[{"memory_mb": 200}])["count"] == 2
    for name in "vw":
        assert select_one(fleet, name, **member, devices=[{"memory_mb": 200}])["devices"] == [
            {"id": "g0", "memory_mb": 200, "cores": 0}
        ]
    with pytest.raises(NoValidHost):
        select_one(fleet, "z", resources={}, devices=[{"memory_mb": 100}])


def test_instances_use_the_cpus_and_pages_of_the_block():
    nodes = [
        {
            "id": index,
            "dedicated_cpus": list(range(4 * index, 4 * index + 4)),
            "memory_mb": {"4": 1_024, "2048": 1_024},
        }
        for index in range(2)
    ]
    inventory = {"PCPU": {"total": 8}, "MEMORY_MB": {"total": 4_096}}
    fleet = InMemoryFleet({"name": "a", "inventory": inventory, "numa_nodes": nodes})
    request = {"resources": {"PCPU": 2, "MEMORY_MB": 512}, "project": "p", "numa": {"page_size": "large"}}
    fleet.place_instances("first", **request)
    create_reservation(fleet, 2, **request)
    fleet.call_method("release", instances=["first"])
    reserved_nodes = fleet.call_method("get_host", name="a")["numa_nodes"]
    selections = [select_one(fleet, name, **request, reservation="r") for name in "xy"]
    assert fleet.call_method("get_host", name="a")["numa_nodes"] == reserved_nodes
    pinned_cpus = sorted(cpu for selection in selections for cpu in selection["numa"][0]["pinned_cpus"])
    assert pinned_cpus == [cpu for node in reserved_nodes for cpu in node["pinned_cpus"]]
    assert fleet.call_method("capacity", **request, reservation="r")["count"] == 0


def test_instance_uses_the_pool_of_the_block_although_another_has_more_free():
    fleet = InMemoryFleet(build_host("a"), pools=[build_pool("one", 100, "a"), build_pool("two", 90, "a")])
    request = {"resources": {"DISK_GB": 50}, "project": "p"}
    create_reservation(fleet, **request)
    select_one(fleet, "x", **request | {"resources": {"DISK_GB": 20}}, reservation="r")
    assert (fleet.get_pool_usage("one"), fleet.get_pool_usage("two")) == (50, 0)


def test_blocks_are_charged_to_a_pool_that_is_added_later():
    fleet = InMemoryFleet({"name": "a", "inventory": {"DISK_GB": {"total": 100}}})
    create_reservation(fleet, resources={"DISK_GB": 50}, project="p")
    select_one(fleet, "x", resources={"DISK_GB": 20}, project="p", reservation="r")
    fleet.call_method("set_config", config={"pools": [build_pool("ceph", 100, "a")]})
    assert (fleet.get_host_usage("a"), fleet.get_pool_usage("ceph")) == ({}, 50)


def test_reservation_without_project_serves_only_moves():
    fleet = InMemoryFleet(build_host("a", 4))
    fleet.place_instances("x", **CPU)
    fleet.call_method("report_host", **build_host("b", 4))
    create_reservation(fleet, resources={"VCPU": 4})
    with pytest.raises(Forbidden, match="only moves"):
        select_one(fleet, "y", **CPU, reservation="r")
    with pytest.raises(NoValidHost):
        select_one(fleet, "x", move=True)
    assert select_one(fleet, "x", move=True, reservation="r")["host"] == "b"
    assert select_one(fleet, "x", move=True)["host"] == "b"
    fleet.call_method("finish_move", instance="x", keep="destination")
    assert (fleet.get_host_usage("b"), get_reservation(fleet)["instance_count"]) == ({"VCPU": 4}, 1)


@pytest.mark.parametrize("keep", ["source", "destination"])
def test_resize_that_leaves_its_reservation_needs_its_full_size(keep):
    fleet = InMemoryFleet(build_host("a", 7))
    create_reservation(fleet, **CPU)
    select_one(fleet, "x", **CPU | {"resources": {"VCPU": 2}}, reservation="r")
    resize = {"move": True, "allow_same_host": True}
    assert (
        select_one(fleet, "x", **resize, resources={"VCPU": 4}, reservation="r", dry_run=True)["host"] == "a"
    )
    with pytest.raises(NoValidHost):
        select_one(fleet, "x", **resize, resources={"VCPU": 4})
    select_one(fleet, "x", **resize, resources={"VCPU": 3})
    assert fleet.get_host_usage("a") == {"VCPU": 7}
    fleet.call_method("finish_move", instance="x", keep=keep)
    assert fleet.get_host_usage("a") == {"VCPU": 4 if keep == "source" else 7}


def test_affinity_group_starts_on_the_host_whose_blocks_hold_all_of_it():
    fleet = InMemoryFleet(build_host("small", 4), build_host("big", 8))
    create_reservation(fleet, 3, **CPU)
    request = CPU | {"reservation": "r", "group": {"name": "g", "policy": "affinity"}}
    assert fleet.call_method("capacity", **request)["count"] == 2
    assert fleet.place_instances("x", "y", **request) == ["big", "big"]


def test_explain_and_alternates_cover_the_hosts_of_the_reservation():
    fleet = InMemoryFleet(build_host("a", 4), build_host("b", 4))
    create_reservation(fleet, 2, **CPU)
    fleet.call_method("report_host", **build_host("empty", 64))
    explanation = fleet.call_method("explain", instances=["x"], **CPU, reservation="r")
    assert sorted(ranked_host["host"] for ranked_host in explanation["ranked"]) == ["a", "b"]
    assert [(rejection["kind"], rejection["count"]) for rejection in explanation["rejections"]] == [
        ("reservation", 1)
    ]
    selection = select_one(fleet, "x", **CPU, reservation="r")
    assert sorted([selection["host"], *selection["alternates"]]) == ["a", "b"]


@pytest.mark.parametrize("failure", ["down", "disabled", "removed"])
def test_only_unused_blocks_leave_a_failed_host(failure):
    fleet = InMemoryFleet(build_host("a", 12))
    create_reservation(fleet, 3, **CPU)
    select_one(fleet, "x", **CPU | {"resources": {"VCPU": 1}}, reservation="r")
    if failure == "disabled":
        fleet.call_method("set_host", name="a", enabled=False)
    elif failure == "removed":
        fleet.call_method("remove_host", name="a", force=True)
    fleet.now += 61 if failure == "down" else 1
    fleet.call_method("report_host", **build_host("b", 4))
    fleet.now += 1
    view = get_reservation(fleet)
    assert (view["hosts"], view["unplaced"]) == (
        ({"b": 1}, 2) if failure == "removed" else ({"a": 1, "b": 1}, 1)
    )
    fleet.call_method("report_host", **build_host("c", 64))
    fleet.now += 1
    assert get_reservation(fleet)["unplaced"] == 0


def test_blocks_on_the_only_host_are_unplaced_when_it_is_removed():
    fleet = InMemoryFleet(build_host("a"))
    create_reservation(fleet, **CPU)
    fleet.call_method("remove_host", name="a")
    fleet.now += 1
    assert (get_reservation(fleet)["hosts"], get_reservation(fleet)["unplaced"]) == ({}, 1)
    assert not fleet.service.engine.fleet.hosts.row_by_key


def test_expired_reservation_leaves_ordinary_instances_that_a_successor_does_not_count():
    fleet = InMemoryFleet(build_host("a", 16, instances=[]))
    create_reservation(fleet, 2, **CPU, expires_in_s=10)
    fleet.place_instances("x", "omitted", **CPU, reservation="r")
    for names in (["x", "omitted"], ["x"]):
        fleet.call_method("report_host", **build_host("a", 16, instances=[{"id": name} for name in names]))
    fleet.now += 11
    assert fleet.get_host_usage("a") == {"VCPU": 4}
    fleet.call_method("report_host", **build_host("a", 16, instances=[{"id": "x"}, {"id": "omitted"}]))
    assert create_reservation(fleet, **CPU)["instance_count"] == 0
    fleet.call_method("release", instances=["x", "omitted"])
    assert fleet.get_host_usage("a") == {"VCPU": 4}


def test_exported_state_holds_reservations_and_preemptions():
    fleet = InMemoryFleet(build_host("a"))
    create_reservation(fleet, **CPU)
    fleet.place_instances("spot", **CPU, preemptible=True)
    fleet.place_instances("x", **CPU, preempt=True)
    page = fleet.service.engine.execute("export_state", ExportState())
    copy = Engine.from_records(msgspec.msgpack.decode(page.records), page.now)
    assert copy.fleet.counters == fleet.service.engine.fleet.counters
    assert copy.execute("list_reservations", Nothing()).reservations[0].hosts == {"a": 1}


def test_small_page_instance_in_huge_page_blocks_is_charged_its_small_pages():
    fleet, request = InMemoryFleet(build_huge_page_host("a")), {"resources": {"MEMORY_MB": 8}, "project": "p"}
    create_reservation(fleet, **request, numa={"page_size": "large"})
    select_one(fleet, "x", **request, reservation="r")
    assert fleet.get_host_usage("a") == {"MEMORY_MB": 8}
    assert fleet.call_method("capacity", resources={"MEMORY_MB": 2})["count"] == 0


def test_move_out_of_a_reservation_keeps_the_pool_and_device_that_the_blocks_lack():
    fleet = InMemoryFleet(build_host("a", devices=DEVICES[:1]), pools=[build_pool("ceph", 100, "a")])
    create_reservation(fleet, **CPU)
    select_one(fleet, "x", resources={"VCPU": 4, "DISK_GB": 80}, devices=[{}], project="p", reservation="r")
    assert select_one(fleet, "x", move=True, allow_same_host=True)["devices"][0]["id"] == "g0"
    assert (fleet.get_host_usage("a"), fleet.get_pool_usage("ceph")) == ({"VCPU": 8}, 80)


def test_move_into_another_reservation_needs_again_what_returns_to_the_first():
    fleet = InMemoryFleet(build_host("a"), pools=[build_pool("ceph", 100, "a")])
    request = {"resources": {"VCPU": 4, "DISK_GB": 80}, "project": "p"}
    create_reservation(fleet, **request)
    create_reservation(fleet, **CPU, name="other")
    select_one(fleet, "x", **request, reservation="r")
    with pytest.raises(NoValidHost):
        select_one(fleet, "x", move=True, allow_same_host=True, reservation="other")


@pytest.mark.parametrize("host_count", [0, 1])
def test_reservation_is_no_valid_host_if_no_host_is_up(host_count):
    fleet = InMemoryFleet(*[build_host("a")] * host_count)
    fleet.now += 61
    with pytest.raises(NoValidHost):
        create_reservation(fleet, **CPU)


def test_move_within_a_reservation_needs_its_pool_again_unless_it_stays_on_its_host():
    pools = [build_pool("one", 90, "a", "b"), build_pool("two", 80, "b")]
    fleet = InMemoryFleet(build_host("a", 8), build_host("b", 4), pools=pools)
    request = {"resources": {"VCPU": 4, "DISK_GB": 80}, "project": "p", "reservation": "r"}
    assert create_reservation(fleet, 2, resources=request["resources"], project="p")["hosts"] == {
        "a": 1,
        "b": 1,
    }
    select_one(fleet, "x", **request, force_hosts=["a"])
    with pytest.raises(NoValidHost):
        select_one(fleet, "x", move=True, reservation="r")
    assert select_one(fleet, "x", move=True, reservation="r", allow_same_host=True)["host"] == "a"
    assert fleet.get_pool_usage("one") == 80
