"""What counts toward a quota."""

import pytest

from steelyard import InvalidRequest, QuotaExceeded
from tests.engine.fleets import InMemoryFleet, build_host, build_pool

REQUEST = {"resources": {"VCPU": 2}, "project": "p"}


def create_fleet(**limits):
    hosts = (build_host(name, 64, devices=[{"id": "g0", "memory_mb": 1_000}]) for name in "ab")
    return InMemoryFleet(
        *hosts, quotas=[{"project": "p", "limits": limits}], pools=[build_pool("ceph", 999, "a", "b")]
    )


def get_used(fleet):
    (quota,) = fleet.call_method("list_quotas")["quotas"]
    return {key: usage["used"] for key, usage in quota["usage"].items()}


@pytest.mark.parametrize(
    ("limits", "fields"),
    [
        ({"instances": 3}, {}),
        ({"preemptible_instances": 3, "VCPU": 0}, {"preemptible": True}),
        (
            {"DISK_GB": 100},
            {"resources": {"DISK_GB": 10}, "pools": [{"kind": "storage", "resources": {"DISK_GB": 20}}]},
        ),
        ({"device_memory_mb": 700}, {"devices": [{"memory_mb": 200}]}),
        ({"device_memory_mb": 700}, {"devices": [{"memory_percent": 20}]}),
    ],
)
def test_capacity_is_the_largest_request_within_the_quota(limits, fields):
    fleet, key = create_fleet(**limits), next(iter(limits))
    count = fleet.call_method("capacity", **REQUEST | fields)
    assert (count["count"], count["limited_by"]) == (3, f"quota {key}")
    with pytest.raises(QuotaExceeded, match=f"limits {key} to") as exc_info:
        fleet.place_instances(*"wxyz", **REQUEST | fields)
    assert (exc_info.value.data["resource"], exc_info.value.data["used"]) == (key, 0)
    assert len(fleet.place_instances(*"xyz", **REQUEST | fields)) == 3


def test_instance_counts_once_and_for_the_project_of_its_claim():
    fleet = create_fleet(VCPU=8, instances=8)
    fleet.place_instances("x", force_hosts=["a"], **REQUEST)
    for name, cpus in (("a", 2), ("b", 3)):
        listing = [{"id": "x", "resources": {"VCPU": cpus}, "project": "other"}]
        fleet.call_method("report_host", **build_host(name, 64, instances=listing))
    assert get_used(fleet) == {"VCPU": 3, "instances": 1}
    fleet.place_instances("x", move=True)
    fleet.call_method("finish_move", instance="x", keep="destination")
    assert get_used(fleet) == {"VCPU": 2, "instances": 1}


def test_quota_that_is_set_later_counts_existing_instances_and_refuses_only_growth():
    fleet = InMemoryFleet(build_host("a"), build_host("b"))
    fleet.place_instances("x", "y", **REQUEST)
    fleet.place_instances("spot", **REQUEST, preemptible=True)
    fleet.place_instances("foreign", **REQUEST | {"project": "q"})
    fleet.call_method("set_config", config={"quotas": [{"project": "p", "limits": {"VCPU": 1}}]})
    assert get_used(fleet) == {"VCPU": 4}
    (host,) = fleet.place_instances("x", **REQUEST)
    fleet.place_instances("x", **REQUEST, ignore_hosts=[host])
    fleet.place_instances("y", move=True)
    for name, fields in (("spot", {"preemptible": False}), ("foreign", {"project": "p"})):
        with pytest.raises(QuotaExceeded):
            fleet.place_instances(name, move=True, allow_same_host=True, **fields)
    fleet.call_method("set_config", config={})
    assert sorted(fleet.service.engine.fleet.counters) == ["a", "b"]


@pytest.mark.parametrize(
    ("quotas", "message"),
    [
        ([{"project": "p", "limits": {"cores": 1}}], "cores"),
        ([{"project": "p", "limits": {"VCPU": -1}}], "VCPU"),
        ([{"project": "p", "limits": {}}] * 2, "twice"),
    ],
)
def test_invalid_quota_is_refused(quotas, message):
    with pytest.raises(InvalidRequest, match=message):
        InMemoryFleet(quotas=quotas)
