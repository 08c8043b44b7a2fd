"""The choice of victims, and their charge until they are gone."""

import pytest

from steelyard import Conflict, NoValidHost
from steelyard.messages.history import Why
from steelyard.messages.methods import METHODS
from tests.engine.fleets import InMemoryFleet, build_host, build_huge_page_host, build_pool


def place_spot(fleet, name, cpus, host="a", **fields):
    fleet.place_instances(
        name, **{"resources": {"VCPU": cpus}, "preemptible": True, "force_hosts": [host]} | fields
    )


def select_victims(fleet, cpus, names="x", **fields):
    """Return the host and the victims of each instance."""
    request = {"instances": list(names), "resources": {"VCPU": cpus}, "preempt": True} | fields
    selections = fleet.call_method("select_destinations", **request)["selections"]
    return [(selection["host"], selection["preempted"]) for selection in selections]


def send_report(fleet, *names):
    fleet.call_method("report_host", **build_host("a", instances=[{"id": name} for name in names]))


@pytest.fixture
def fleet():
    """Claim x of 4 VCPU has preempted spot, which holds all 8."""
    fleet = InMemoryFleet(build_host("a"), scheduler={"host_down_after_s": 10_000})
    place_spot(fleet, "spot", 8)
    send_report(fleet, "spot")
    assert select_victims(fleet, 4) == [("a", ["spot"])]
    return fleet


def test_hosts_are_ordered_by_priority_then_victim_count_then_weight():
    fleet = InMemoryFleet(
        build_host("high", 4), build_host("many", 4), build_host("light", 4), build_host("heavy", 6)
    )
    place_spot(fleet, "h", 4, "high", priority=2)
    for name in ("m1", "m2"):
        place_spot(fleet, name, 2, "many", priority=1)
    place_spot(fleet, "l", 4, "light", priority=1)
    place_spot(fleet, "w", 4, "heavy", priority=1)
    expected = [("heavy", ["w"]), ("light", ["l"]), ("many", ["m1", "m2"]), ("high", ["h"])]
    ranked = fleet.call_method("explain", instances=["x"], resources={"VCPU": 4}, preempt=True)["ranked"]
    assert [(ranked_host["host"], ranked_host["preempted"]) for ranked_host in ranked] == expected
    assert fleet.call_method("capacity", resources={"VCPU": 4}, preempt=True)["count"] == 4
    assert select_victims(fleet, 4, "vxyz") == expected


def test_released_victim_that_is_listed_again_is_still_the_victim(fleet):
    fleet.call_method("release", instances=["spot"])
    assert (fleet.get_host_usage("a"), select_victims(fleet, 4)) == ({"VCPU": 4}, [("a", [])])
    fleet.call_method("heartbeat", name="a")
    assert (fleet.get_host_usage("a"), select_victims(fleet, 4)) == ({"VCPU": 8}, [("a", ["spot"])])


def test_claim_and_victim_are_charged_in_full_once_listed_together(fleet):
    send_report(fleet, "spot", "x")
    assert fleet.get_host_usage("a") == {"VCPU": 12}
    send_report(fleet, "x")
    assert fleet.get_host_usage("a") == {"VCPU": 4}
    fleet.now += 601
    assert fleet.get_host_usage("a") == {"VCPU": 4}
    assert not fleet.service.engine.fleet.admission.preemptions


@pytest.mark.parametrize("end", ["release", "expiry"])
def test_victim_is_preemptible_again_when_the_claim_ends(fleet, end):
    with pytest.raises(NoValidHost):
        select_victims(fleet, 4, "y")
    with pytest.raises(Conflict, match="spot is being preempted"):
        fleet.place_instances("spot", move=True, allow_same_host=True)
    if end == "release":
        fleet.call_method("release", instances=["x"])
    else:
        fleet.now += 601
        fleet.call_method("heartbeat", name="a")
    assert select_victims(fleet, 4, "y") == [("a", ["spot"])]


async def test_history_of_victim_names_its_preemptor(fleet):
    decision = await fleet.service.dispatch_call(METHODS["why"], Why("spot"))
    assert (decision.outcome, decision.host, decision.preempted_by) == ("preempted", "a", "x")
    assert (await fleet.service.dispatch_call(METHODS["why"], Why("x"))).settled_by == "preemption"


def test_instances_of_one_request_share_a_victim_and_spare_those_they_do_not_need():
    fleet = InMemoryFleet(build_host("a", 12))
    place_spot(fleet, "small", 4)
    place_spot(fleet, "big", 8)
    assert select_victims(fleet, 4, "xy") == [("a", ["big"])] * 2
    assert fleet.get_host_usage("a") == {"VCPU": 12}


def test_claim_is_no_victim_until_its_own_victims_are_gone():
    fleet = InMemoryFleet(build_host("a"))
    place_spot(fleet, "low", 8)
    select_victims(fleet, 4, ["middle"], preemptible=True, priority=1)
    with pytest.raises(NoValidHost):
        select_victims(fleet, 4)
    fleet.call_method("release", instances=["low"])
    assert select_victims(fleet, 8) == [("a", ["middle"])]


def test_victim_frees_its_pool():
    fleet = InMemoryFleet(build_host("a"), build_host("b"), pools=[build_pool("ceph", 100, "a", "b")])
    place_spot(fleet, "diskless", 1)
    place_spot(fleet, "spot", 1, "b", resources={"DISK_GB": 80})
    assert select_victims(fleet, 1, resources={"DISK_GB": 90}) == [("b", ["spot"])]
    assert fleet.get_pool_usage("ceph") == 90


def test_victim_frees_its_scope_in_an_anti_affinity_group():
    fleet, group = InMemoryFleet(build_host("a")), {"name": "g", "policy": "anti-affinity"}
    place_spot(fleet, "other", 1)
    place_spot(fleet, "peer", 1, group=group)
    assert select_victims(fleet, 1, group=group) == [("a", ["peer"])]
    with pytest.raises(NoValidHost):
        select_victims(fleet, 1, "y", group=group)


def test_affinity_group_preempts_only_if_no_host_holds_all_of_it():
    fleet, group = InMemoryFleet(build_host("a"), build_host("b", 4)), {"name": "g", "policy": "affinity"}
    place_spot(fleet, "spot", 8)
    assert select_victims(fleet, 2, "xy", group=group, dry_run=True) == [("b", [])] * 2
    assert select_victims(fleet, 2, "xyz", group=group) == [("a", ["spot"])] * 3


def test_victim_frees_its_pinned_cpus():
    nodes = [
        {"id": index, "dedicated_cpus": [2 * index, 2 * index + 1], "memory_mb": {"4": 64}}
        for index in range(2)
    ]
    fleet = InMemoryFleet({"name": "a", "inventory": {"PCPU": {"total": 4}}, "numa_nodes": nodes})
    for name, priority in (("high", 5), ("low", 1)):
        place_spot(fleet, name, 0, resources={"PCPU": 2}, priority=priority)
    assert select_victims(fleet, 0, resources={"PCPU": 2}) == [("a", ["low"])]
    claims = {claim["instance"]: claim["numa"] for claim in fleet.call_method("list_claims")["claims"]}
    assert claims["x"] == claims["low"]
    assert fleet.get_host_usage("a") == {"PCPU": 4}


def test_instance_in_reservation_is_victim_only_of_requests_that_name_it():
    fleet = InMemoryFleet(build_host("a"))
    fleet.call_method("create_reservation", name="r", count=1, resources={"VCPU": 8}, project="p")
    place_spot(fleet, "spot", 6, project="p", reservation="r")
    with pytest.raises(NoValidHost):
        select_victims(fleet, 4, project="p")
    assert select_victims(fleet, 4, project="p", reservation="r") == [("a", ["spot"])]
    assert fleet.get_host_usage("a") == {"VCPU": 8}
    assert fleet.call_method("capacity", resources={"VCPU": 1}, project="p", reservation="r")["count"] == 2


@pytest.mark.parametrize("fields", [{"preemptible": True}, {"reservation": "r"}])
def test_retry_with_other_admission_fields_is_a_conflict(fleet, fields):
    with pytest.raises(Conflict):
        select_victims(fleet, 4, **fields)


def test_move_keeps_priority_and_a_moving_instance_is_no_victim():
    fleet = InMemoryFleet(build_host("a"), build_host("b"))
    place_spot(fleet, "spot", 8, priority=3)
    fleet.place_instances("spot", move=True)
    with pytest.raises(NoValidHost):
        select_victims(fleet, 8)
    fleet.call_method("finish_move", instance="spot", keep="destination")
    with pytest.raises(NoValidHost):
        select_victims(fleet, 8, force_hosts=["b"], preemptible=True, priority=3)
    assert select_victims(fleet, 8, force_hosts=["b"], preemptible=True, priority=4) == [("b", ["spot"])]


def test_request_replaces_every_member_of_a_full_anti_affinity_group():
    fleet, group = InMemoryFleet(build_host("a")), {"name": "g", "policy": "anti-affinity", "max_members": 2}
    for name in ("p1", "p2"):
        place_spot(fleet, name, 1, group=group)
    assert fleet.call_method("capacity", resources={"VCPU": 1}, group=group, preempt=True)["count"] == 2
    assert select_victims(fleet, 1, "xy", group=group) == [("a", ["p1", "p2"])] * 2


@pytest.mark.parametrize("keep", ["source", "destination"])
def test_claim_that_is_resized_in_place_still_overlaps_its_victims(fleet, keep):
    fleet.place_instances("x", move=True, allow_same_host=True, resources={"VCPU": 2})
    assert fleet.get_host_usage("a") == {"VCPU": 8}
    fleet.call_method("finish_move", instance="x", keep=keep)
    assert fleet.get_host_usage("a") == {"VCPU": 8}
    assert fleet.call_method("capacity", resources={"VCPU": 1}, preempt=True)["count"] == 0


def test_resize_that_preempts_overlaps_its_victims_only_by_its_growth():
    fleet = InMemoryFleet(build_host("a"))
    fleet.place_instances("x", resources={"VCPU": 4})
    place_spot(fleet, "spot", 4)
    assert select_victims(fleet, 6, move=True, allow_same_host=True) == [("a", ["spot"])]
    assert fleet.get_host_usage("a") == {"VCPU": 8}


def test_small_pages_of_a_claim_are_charged_while_its_victim_holds_huge_pages():
    fleet = InMemoryFleet(build_huge_page_host("a"))
    place_spot(fleet, "spot", 0, resources={"VCPU": 8, "MEMORY_MB": 8}, numa={"page_size": "large"})
    assert select_victims(fleet, 0, resources={"VCPU": 8, "MEMORY_MB": 8}) == [("a", ["spot"])]
    assert fleet.get_host_usage("a") == {"VCPU": 8, "MEMORY_MB": 8}
    assert fleet.call_method("capacity", resources={"MEMORY_MB": 2})["count"] == 0


def test_victim_is_kept_if_the_claims_need_its_small_pages():
    fleet = InMemoryFleet(build_huge_page_host("a"))
    for name in ("s1", "s2"):
        place_spot(fleet, name, 0, resources={"MEMORY_MB": 4})
    assert select_victims(fleet, 0, "xy", resources={"MEMORY_MB": 4}) == [("a", ["s1", "s2"])] * 2


def test_victim_is_spared_if_its_node_has_enough_without_it():
    fleet = InMemoryFleet(build_huge_page_host("a"))
    place_spot(fleet, "small", 2, numa={})
    place_spot(fleet, "big", 5, numa={}, priority=1)
    assert select_victims(fleet, 3, "xy", numa={}) == [("a", ["big"])] * 2


@pytest.mark.parametrize("entry", [{"count": 2}, {"count": 2, "memory_mb": 900}])
def test_host_with_fewest_victims_is_found_behind_many_with_more_weight(entry):
    devices = [{"id": name, "memory_mb": 1_000} for name in ("g0", "g1")]
    host_count = 100 if "memory_mb" in entry else 300
    fleet = InMemoryFleet(build_host("best", 4, devices=devices))
    place_spot(fleet, "whole", 1, "best", devices=[{"count": 2}])
    for name in map(str, range(host_count)):
        fleet.call_method("report_host", **build_host(name, 64, devices=devices))
        for index in range(2):
            place_spot(fleet, f"{name}-{index}", 1, name, devices=[{}])
    assert select_victims(fleet, 1, devices=[entry]) == [("best", ["whole"])]


def test_capacity_is_zero_while_the_affinity_group_changes_its_scope():
    fleet, group = InMemoryFleet(build_host("a"), build_host("b")), {"name": "g", "policy": "affinity"}
    place_spot(fleet, "member", 1, group=group)
    fleet.place_instances("member", move=True)
    assert fleet.call_method("capacity", resources={"VCPU": 1}, group=group, preempt=True)["count"] == 0
