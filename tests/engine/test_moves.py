"""Moves where they meet pools, groups, devices and reports."""

import pytest

from steelyard import NoValidHost
from tests.engine.fleets import InMemoryFleet, build_host, build_pool

VM = {"VCPU": 2, "DISK_GB": 40}
CEPH_INSTANCE = {
    "id": "vm",
    "resources": {"VCPU": 2},
    "pools": [{"name": "ceph", "resources": {"DISK_GB": 40}}],
}
AFFINITY_GROUP = {"name": "db", "policy": "affinity"}
DEVICE = {"id": "g0", "memory_mb": 1_000}


@pytest.fixture
def ceph_fleet():
    fleet = InMemoryFleet(build_host("a"), build_host("b"), pools=[build_pool("ceph", 1_000, "a", "b")])
    fleet.place_instances("vm", resources=VM, force_hosts=["a"])
    return fleet


@pytest.mark.parametrize("reporter", ["a", "b"])
@pytest.mark.parametrize("keep", ["source", "destination"])
def test_disk_first_reported_under_pools_during_move_is_counted_once(ceph_fleet, reporter, keep):
    ceph_fleet.place_instances("vm", move=True)
    ceph_fleet.call_method("report_host", **build_host(reporter, instances=[CEPH_INSTANCE]))
    assert ceph_fleet.get_pool_usage("ceph") == 40
    ceph_fleet.call_method("finish_move", instance="vm", keep=keep)
    assert ceph_fleet.get_pool_usage("ceph") == 40


@pytest.mark.parametrize(
    "report_fields", [{"resources": None}, {"partial": True}], ids=["no resources", "partial"]
)
def test_disk_reported_under_pools_replaces_claimed_disk_in_incomplete_report(ceph_fleet, report_fields):
    ceph_fleet.call_method("report_host", **build_host("a", instances=[CEPH_INSTANCE | report_fields]))
    assert ceph_fleet.get_pool_usage("ceph") == 40


def test_a_disk_can_be_resized_after_an_earlier_move(ceph_fleet):
    ceph_fleet.call_method("report_host", **build_host("a", instances=[CEPH_INSTANCE]))
    ceph_fleet.place_instances("vm", move=True)
    ceph_fleet.call_method("finish_move", instance="vm", keep="destination")
    ceph_fleet.place_instances("vm", move=True, resources={"DISK_GB": 100})
    assert ceph_fleet.get_pool_usage("ceph") == 100


def test_original_request_is_idempotent_after_move(ceph_fleet):
    ceph_fleet.call_method("report_host", **build_host("a", instances=[CEPH_INSTANCE]))
    ceph_fleet.place_instances("vm", move=True)
    ceph_fleet.call_method("finish_move", instance="vm", keep="destination")
    assert ceph_fleet.place_instances("vm", resources=VM) == ["b"]


def test_request_with_disk_in_resources_matches_adopted_instance_on_pool():
    fleet = InMemoryFleet(build_host("a", instances=[CEPH_INSTANCE]), pools=[build_pool("ceph", 1_000, "a")])
    assert fleet.place_instances("vm", resources=VM) == ["a"]


def test_instance_with_unknown_pool_name_stays_in_accounted_pool():
    pools = [build_pool("first", 100, "a", "b"), build_pool("tiny", 10, "c")]
    fleet = InMemoryFleet(
        build_host("a", instances=[CEPH_INSTANCE]), build_host("b"), build_host("c", 64), pools=pools
    )
    assert fleet.place_instances("vm", move=True) == ["b"]
    assert (fleet.get_pool_usage("first"), fleet.get_pool_usage("tiny")) == (40, 0)


def test_affinity_group_moves_to_only_host_with_enough_capacity():
    small_hosts = [build_host(f"small{index}", 3) for index in range(200)]
    fleet = InMemoryFleet(
        build_host("old"), build_host("big", 64), *small_hosts, filter_scheduler={"cpu_weight_multiplier": -1}
    )
    fleet.place_instances("x", "y", resources={"VCPU": 2}, group=AFFINITY_GROUP, force_hosts=["old"])
    assert fleet.place_instances("x", "y", move=True) == ["big", "big"]


def test_two_affinity_groups_move_in_one_request():
    fleet = InMemoryFleet(
        build_host("old"),
        build_host("big", 10),
        build_host("small", 3),
        filter_scheduler={"cpu_weight_multiplier": -1},
    )
    fleet.place_instances("x1", "x2", resources={"VCPU": 2}, group=AFFINITY_GROUP, force_hosts=["old"])
    fleet.place_instances(
        "y1", "y2", resources={"VCPU": 2}, group=AFFINITY_GROUP | {"name": "web"}, force_hosts=["old"]
    )
    assert fleet.place_instances("x1", "x2", "y1", "y2", move=True) == ["big"] * 4


def test_explain_predicts_host_for_rescheduled_instance():
    fleet = InMemoryFleet(build_host("a"), build_host("b"))
    request = {"resources": {"VCPU": 1}, "group": AFFINITY_GROUP}
    fleet.place_instances("vm", force_hosts=["a"], **request)
    ranked = fleet.call_method("explain", instances=["vm"], ignore_hosts=["a"], **request)["ranked"]
    assert (
        [ranked_host["host"] for ranked_host in ranked]
        == fleet.place_instances("vm", ignore_hosts=["a"], **request)
        == ["b"]
    )


def test_same_host_resize_reuses_its_exclusive_device():
    fleet = InMemoryFleet(build_host("a", devices=[DEVICE]))
    fleet.place_instances("vm", resources={"VCPU": 6}, devices=[{"exclusive": True}])
    assert fleet.place_instances("vm", move=True, allow_same_host=True, resources={"VCPU": 8}) == ["a"]
    view = fleet.call_method("get_host", name="a")
    assert view["used"] == {"VCPU": 8}
    assert view["devices"][0]["used"] == {"slots": 1, "cores": 100, "memory_mb": 1_000}


def test_a_move_does_not_keep_the_ids_of_devices():
    fleet = InMemoryFleet(
        build_host("a", devices=[DEVICE]), build_host("b", devices=[DEVICE | {"id": "other"}])
    )
    fleet.place_instances("vm", resources={}, devices=[{"ids": ["g0"], "memory_mb": 100}])
    assert fleet.place_instances("vm", move=True) == ["b"]


def test_destination_claim_expiry_on_heartbeat_aborts_move():
    fleet = InMemoryFleet(
        build_host("a"), build_host("b", instances=[]), scheduler={"host_down_after_s": 10_000}
    )
    fleet.place_instances("vm", resources={"VCPU": 2}, force_hosts=["a"])
    fleet.place_instances("vm", move=True)
    fleet.now += 601
    fleet.call_method("heartbeat", name="b")
    fleet.call_method("finish_move", instance="vm", keep="destination")
    assert (fleet.get_host_usage("a"), fleet.get_host_usage("b")) == ({"VCPU": 2}, {})


def test_source_host_counts_toward_anti_affinity_until_move_finishes():
    fleet, request = (
        InMemoryFleet(build_host("a"), build_host("b")),
        {"resources": {}, "group": AFFINITY_GROUP | {"policy": "anti-affinity"}},
    )
    (source,) = fleet.place_instances("x", **request)
    fleet.place_instances("x", move=True)
    fleet.call_method("report_host", **build_host(source, instances=[]))
    with pytest.raises(NoValidHost, match="anti-affinity group db"):
        fleet.place_instances("y", **request)
    fleet.call_method("finish_move", instance="x", keep="destination")
    assert fleet.place_instances("y", **request) == [source]


def test_busy_instance_counts_as_io_operation_after_resize_claim_expires():
    fleet = InMemoryFleet(
        build_host("a", instances=[{"id": "vm", "resources": {"VCPU": 1}, "task_state": "resize_prep"}])
    )
    fleet.place_instances("vm", move=True, allow_same_host=True)
    fleet.now += 601
    assert fleet.call_method("get_host", name="a")["io_ops"] == 1


def test_zero_size_disk_does_not_pin_instance_to_pool():
    diskless = {"id": "vm", "resources": {"VCPU": 1, "DISK_GB": 0}}
    fleet = InMemoryFleet(
        build_host("a", instances=[diskless]),
        build_host("b"),
        pools=[build_pool("one", 50, "a"), build_pool("two", 50, "b")],
    )
    assert fleet.place_instances("vm", move=True, resources={"DISK_GB": 10}) == ["b"]


def test_volume_is_not_treated_as_root_disk_of_diskless_instance():
    fleet = InMemoryFleet(build_host("a"), build_host("b"), pools=[build_pool("ceph", 1_000, "a", "b")])
    fleet.place_instances(
        "vm", resources={"DISK_GB": 0}, pools=[{"kind": "storage", "resources": {"DISK_GB": 15}}]
    )
    fleet.place_instances("vm", move=True, resources={"DISK_GB": 40})
    assert fleet.get_pool_usage("ceph") == 55


@pytest.mark.parametrize(
    "other_params", [{}, {"group": AFFINITY_GROUP | {"name": "web"}}], ids=["no group", "another group"]
)
def test_affinity_group_move_requires_capacity_only_for_its_members(other_params):
    fleet = InMemoryFleet(build_host("old"), build_host("a", 4), build_host("b", 4))
    fleet.place_instances("x1", "x2", resources={"VCPU": 2}, group=AFFINITY_GROUP, force_hosts=["old"])
    fleet.place_instances("y1", "y2", resources={"VCPU": 2}, force_hosts=["old"], **other_params)
    x1, x2, y1, y2 = fleet.place_instances("x1", "x2", "y1", "y2", move=True)
    assert x1 == x2 != y1 == y2


def test_affinity_group_resizes_on_same_host_without_capacity_for_second_copy():
    fleet = InMemoryFleet(build_host("a", 6), filter_scheduler={"max_instances_per_host": 2})
    fleet.place_instances("x", "y", resources={"VCPU": 2}, group=AFFINITY_GROUP)
    assert fleet.place_instances("x", "y", move=True, allow_same_host=True, resources={"VCPU": 3}) == [
        "a",
        "a",
    ]


def test_affinity_group_on_pool_moves_to_host_without_local_disk():
    fleet = InMemoryFleet(build_host("a"), build_host("b"), pools=[build_pool("ceph", 80, "a", "b")])
    fleet.place_instances("x", "y", resources=VM, group=AFFINITY_GROUP, force_hosts=["a"])
    assert fleet.place_instances("x", "y", move=True) == ["b", "b"]


def test_affinity_group_moves_to_only_host_with_enough_devices():
    single_device_hosts = [build_host(f"h{index}", 64, devices=[DEVICE]) for index in range(200)]
    dual_device_hosts = [build_host(name, devices=[DEVICE, DEVICE | {"id": "g1"}]) for name in ("old", "new")]
    fleet = InMemoryFleet(*dual_device_hosts, *single_device_hosts, devices={"policy": "binpack"})
    fleet.place_instances(
        "x", "y", resources={"VCPU": 1}, devices=[{}], group=AFFINITY_GROUP, force_hosts=["old"]
    )
    assert fleet.place_instances("x", "y", move=True) == ["new", "new"]


def test_request_with_device_id_is_idempotent_after_move():
    fleet = InMemoryFleet(build_host("a", devices=[DEVICE]), build_host("b", devices=[DEVICE]))
    request = {"resources": {}, "devices": [{"ids": ["g0"], "memory_mb": 100}]}
    fleet.place_instances("vm", **request)
    destinations = fleet.place_instances("vm", move=True)
    fleet.call_method("finish_move", instance="vm", keep="destination")
    assert fleet.place_instances("vm", **request) == destinations


def test_adopted_instance_allocates_same_device_count_at_destination():
    devices = [DEVICE, DEVICE | {"id": "g1"}]
    device_usages = [{"id": "g0", "memory_mb": 600, "cores": 20}, {"id": "g1", "memory_mb": 100}]
    adopted_instance = {"id": "vm", "resources": {}, "devices": device_usages}
    fleet = InMemoryFleet(
        build_host("a", devices=devices, instances=[adopted_instance]), build_host("b", devices=devices)
    )
    (selection,) = fleet.call_method("select_destinations", instances=["vm"], move=True)["selections"]
    assert sorted((usage["memory_mb"], usage["cores"]) for usage in selection["devices"]) == [
        (100, 0),
        (600, 20),
    ]


def test_retried_move_returns_same_destination(ceph_fleet):
    request = {
        "move": True,
        "resources": {"DISK_GB": 60},
        "pools": [{"kind": "storage", "resources": {"DISK_GB": 5}}],
    }
    assert (
        ceph_fleet.place_instances("vm", **request)
        == ceph_fleet.place_instances("vm", **request)
        == ceph_fleet.place_instances("vm", move=True)
    )
    assert ceph_fleet.get_pool_usage("ceph") == 65


def test_move_ignores_tag_removed_from_config():
    fleet = InMemoryFleet(build_host("a"), build_host("b"), tags=[{"name": "ssd", "members": ["a"]}])
    fleet.place_instances("vm", resources={"VCPU": 1}, tags={"ssd": "prefer"})
    fleet.call_method("set_config", config={})
    assert fleet.place_instances("vm", move=True) == ["b"]
