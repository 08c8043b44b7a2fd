"""Reports and heartbeats that are older than the calls before them."""

from functools import partial

import pytest

from steelyard import Conflict, NoValidHost, Unavailable
from tests.engine.fleets import InMemoryFleet, build_host, build_pool

AFFINITY = {"resources": {"VCPU": 1}, "group": {"name": "web", "policy": "affinity"}}
ANTI_AFFINITY = {"resources": {"VCPU": 1}, "group": {"name": "web", "policy": "anti-affinity"}}


def send_report(fleet, host, cpus_by_instance, cpus=8, **fields):
    instances = [
        {"id": name, "resources": {"VCPU": count}, "group": "web"} for name, count in cpus_by_instance.items()
    ]
    fleet.call_method("report_host", **build_host(host, cpus, instances=instances, **fields))


def list_valid_hosts(fleet, **request):
    ranked = fleet.call_method("explain", **{"instances": ["probe"]} | request)["ranked"]
    return sorted(ranked_host["host"] for ranked_host in ranked)


@pytest.fixture
def fleet():
    hosts = (build_host(name, rack=rack, instances=[]) for name, rack in ("ar", "br", "cs"))
    return InMemoryFleet(*hosts, scheduler={"host_down_after_s": 10_000})


def test_listing_on_former_host_counts_for_anti_affinity_but_not_for_affinity(fleet):
    fleet.place_instances("x", force_hosts=["a"], **AFFINITY)
    send_report(fleet, "a", {"x": 1})
    fleet.place_instances("x", move=True, force_hosts=["b"])
    fleet.call_method("finish_move", instance="x", keep="destination")
    fleet.call_method("heartbeat", name="a")
    assert list_valid_hosts(fleet, **AFFINITY) == ["b"]
    assert list_valid_hosts(fleet, **ANTI_AFFINITY) == ["c"]


def test_listing_of_released_member_counts_for_affinity_only_after_claim_ttl(fleet):
    fleet.place_instances("x", force_hosts=["a"], **AFFINITY)
    send_report(fleet, "a", {"x": 1})
    fleet.call_method("release", instances=["x"])
    fleet.place_instances("y", force_hosts=["b"], **AFFINITY)
    fleet.call_method("heartbeat", name="a")
    assert (fleet.get_host_usage("a"), list_valid_hosts(fleet, **AFFINITY)) == ({"VCPU": 1}, ["b"])
    fleet.now += 601
    fleet.call_method("heartbeat", name="a")
    assert list_valid_hosts(fleet, **AFFINITY) == ["a", "b"]


@pytest.mark.parametrize(("keep", "expected_host"), [("source", "a"), ("destination", "b")])
def test_new_member_conflicts_while_affinity_group_changes_scope(fleet, keep, expected_host):
    fleet.place_instances("x", force_hosts=["a"], **AFFINITY)
    fleet.place_instances("x", move=True, force_hosts=["b"])
    with pytest.raises(Conflict, match="web is moving from a to b"):
        fleet.place_instances("y", **AFFINITY)
    assert list_valid_hosts(fleet, **AFFINITY) == ["b"]
    assert fleet.place_instances("x", **AFFINITY) == ["a"]
    fleet.call_method("finish_move", instance="x", keep=keep)
    assert fleet.place_instances("y", **AFFINITY) == [expected_host]


def test_new_member_is_placed_during_move_within_scope(fleet):
    request = AFFINITY | {"group": AFFINITY["group"] | {"scope": "rack"}}
    fleet.place_instances("x", force_hosts=["a"], **request)
    fleet.place_instances("x", move=True, force_hosts=["b"])
    assert fleet.place_instances("y", ignore_hosts=["a"], **request) == ["b"]


def test_move_obeys_last_claimed_policy_while_group_has_members(fleet):
    list_destinations = partial(list_valid_hosts, fleet, instances=["adopted"], move=True)
    send_report(fleet, "a", {"adopted": 1})
    fleet.place_instances("y", force_hosts=["b"], **ANTI_AFFINITY)
    assert list_destinations() == ["c"]
    assert list_destinations(group=AFFINITY["group"]) == ["b"]
    fleet.place_instances("z", force_hosts=["b"], **AFFINITY)
    assert list_destinations() == ["b"]
    fleet.call_method("release", instances=["adopted", "y", "z"])
    send_report(fleet, "a", {"other": 1})
    send_report(fleet, "b", {"peer": 1})
    assert list_valid_hosts(fleet, instances=["other"], move=True) == ["b", "c"]


@pytest.mark.parametrize(("old_cpus", "new_cpus"), [(2, 8), (8, 2)])
def test_resize_is_charged_the_larger_amount_until_listed(fleet, old_cpus, new_cpus):
    send_report(fleet, "a", {"x": old_cpus})
    fleet.place_instances(
        "x", move=True, allow_same_host=True, force_hosts=["a"], resources={"VCPU": new_cpus}
    )
    fleet.call_method("finish_move", instance="x", keep="destination")
    fleet.call_method("heartbeat", name="a")
    send_report(fleet, "a", {"x": old_cpus})
    assert fleet.get_host_usage("a") == {"VCPU": 8}
    send_report(fleet, "a", {"x": new_cpus})
    send_report(fleet, "a", {"x": 1})
    assert fleet.get_host_usage("a") == {"VCPU": 1}


def test_reverted_shrink_is_not_undone_by_stale_report(fleet):
    send_report(fleet, "a", {"x": 6})
    fleet.place_instances("x", move=True, allow_same_host=True, force_hosts=["a"], resources={"VCPU": 3})
    fleet.call_method("finish_move", instance="x", keep="source")
    send_report(fleet, "a", {"x": 6})
    send_report(fleet, "a", {"x": 3})
    assert fleet.get_host_usage("a") == {"VCPU": 6}


def test_unlisted_resize_expires_on_heartbeat(fleet):
    send_report(fleet, "a", {"x": 2})
    fleet.place_instances("x", move=True, allow_same_host=True, force_hosts=["a"], resources={"VCPU": 8})
    fleet.call_method("finish_move", instance="x", keep="destination")
    fleet.call_method("heartbeat", name="a")
    fleet.now += 601
    fleet.call_method("heartbeat", name="a")
    assert fleet.get_host_usage("a") == {"VCPU": 2}


def test_stale_listing_does_not_free_device_of_resized_instance():
    devices = [{"id": name, "memory_mb": 100} for name in ("g0", "g1")]
    listing = [{"id": "x", "resources": {}, "devices": [{"id": "g0", "memory_mb": 100, "cores": 100}]}]
    fleet = InMemoryFleet(build_host("a", devices=devices, instances=listing))
    fleet.place_instances("x", move=True, allow_same_host=True, devices=[{"ids": ["g1"]}])
    fleet.call_method("finish_move", instance="x", keep="destination")
    fleet.call_method("heartbeat", name="a")
    with pytest.raises(NoValidHost):
        fleet.place_instances("y", resources={}, devices=[{}])


def test_repeated_report_does_not_confirm_later_claim_of_same_id(fleet):
    send_report(fleet, "a", {"x": 2}, boot="b", seq=1)
    fleet.call_method("release", instances=["x"])
    fleet.place_instances("x", resources={"VCPU": 8}, force_hosts=["a"])
    fleet.call_method("heartbeat", name="a", boot="b", seq=1)
    send_report(fleet, "a", {"x": 2}, boot="b", seq=1)
    assert fleet.get_host_usage("a") == {"VCPU": 8}
    send_report(fleet, "a", {}, boot="b", seq=2)
    assert fleet.get_host_usage("a") == {"VCPU": 8}


def test_id_listed_by_every_host_is_charged_to_each_in_bounded_records():
    fleet, names = InMemoryFleet(), [f"h{index:02}" for index in range(60)]
    for name in names:
        send_report(fleet, name, {"Domain-0": 1})
    records = fleet.service.engine.view.records
    assert max(map(len, records.values())) < 1_000
    claims = fleet.call_method("list_claims")["claims"]
    assert [(claim["instance"], claim["host"]) for claim in claims] == [("Domain-0", name) for name in names]
    assert fleet.place_instances("Domain-0", resources={"VCPU": 1}) == ["h00"]
    send_report(fleet, "h59", {})
    assert fleet.call_method("get_status")["instances"] == 59
    fleet.call_method("release", instances=["Domain-0"])
    assert fleet.call_method("get_status")["instances"] == 0


@pytest.mark.parametrize(
    ("request_fields", "is_closed"),
    [
        ({"resources": {"DISK_GB": 100}}, True),
        (AFFINITY, True),
        (ANTI_AFFINITY | {"group": ANTI_AFFINITY["group"] | {"scope": "rack"}}, True),
        (ANTI_AFFINITY, False),
        ({"resources": {"VCPU": 1}}, False),
    ],
)
@pytest.mark.parametrize("reopened_by", ["report", "timeout"])
def test_restore_closes_pools_and_scopes_of_unreported_hosts(request_fields, is_closed, reopened_by):
    fleet = InMemoryFleet(
        *(build_host(name, rack="r") for name in "ab"), pools=[build_pool("ceph", 100, "a", "b")]
    )
    fleet.service.engine.create_identity("fleet-id", is_lost=False)
    fleet.service.engine.prepare_restore()
    fleet.now += 1_000
    send_report(fleet, "a", {}, rack="r")
    if is_closed:
        with pytest.raises(Unavailable, match="b, which has not reported since the restore"):
            fleet.place_instances("x", **request_fields)
        if reopened_by == "report":
            send_report(fleet, "b", {}, rack="r")
        else:
            fleet.now += 61
            fleet.call_method("heartbeat", name="a")
    assert fleet.place_instances("x", force_hosts=["a"], **request_fields) == ["a"]
