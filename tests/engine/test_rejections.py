"""NoValidHost and `explain` report the filters that rejected the hosts."""

import pytest

from steelyard import NoValidHost
from tests.engine.fleets import InMemoryFleet, build_host, build_pool

CPU, DISK = {"resources": {"VCPU": 1}}, {"resources": {"DISK_GB": 10}}
MEMBER = {"id": "member", "resources": {"VCPU": 1}, "group": "web"}
CEPH = [build_pool("ceph", 50, "a", "b")]
GOLD = {"name": "gold", "kind": "storage"}


def build_group_request(policy, **extra_fields):
    return CPU | {"group": {"name": "web", "policy": policy, **extra_fields}}


def build_policy_config(tag, strategy):
    return {"tags": [tag], "policies": [{"name": "house-rule", "tag": tag["name"], "strategy": strategy}]}


@pytest.mark.parametrize(
    ("config", "ask", "expected_phrases"),
    [
        ({}, build_group_request("anti-affinity", scope="rack"), ["anti-affinity group web", "rack"]),
        (
            {},
            build_group_request("affinity") | {"ignore_hosts": ["a"]},
            ["affinity group web", "ignore_hosts"],
        ),
        ({}, build_group_request("affinity", scope="zone"), ["no zone", "web"]),
        ({"pools": CEPH}, {"resources": {"DISK_GB": 51}}, ["ceph", "50 DISK_GB"]),
        ({"pools": CEPH}, CPU | {"pools": [{"kind": "network", "resources": {}}]}, ["network"]),
        ({"pools": CEPH}, CPU | {"pools": [{"kind": "storage", "name": "nfs", "resources": {}}]}, ["nfs"]),
        (
            {"pools": CEPH} | build_policy_config(GOLD | {"members": ["ceph"]}, "exclude"),
            DISK,
            ["ceph", "gold", "house-rule"],
        ),
        (build_policy_config(GOLD, "require"), DISK, ["own disk", "gold", "house-rule"]),
        (build_policy_config({"name": "ssd"}, "require"), CPU, ["ssd", "house-rule"]),
        (
            {"tags": [{"name": "low", "default": "exclude", "when": "host.free_cpu_count < 9"}]},
            CPU,
            ["low", "default"],
        ),
        ({"filter_scheduler": {"max_io_ops_per_host": 0}}, CPU, ["max_io_ops_per_host"]),
        ({"metrics": {"weight_setting": "cpu.percent=-1"}}, CPU, ["cpu.percent"]),
        ({}, CPU | {"devices": [{"models": ["H100"]}]}, ["H100"]),
    ],
)
def test_rejection_names_filter_and_counts_every_host(config, ask, expected_phrases):
    fleet = InMemoryFleet(build_host("a", rack="r", instances=[MEMBER]), build_host("b", rack="r"), **config)
    with pytest.raises(NoValidHost) as exc_info:
        fleet.place_instances("vm", **ask)
    rejected = fleet.call_method("explain", instances=["vm"], **ask)["rejected"]
    assert sum(rejected.values()) == 2
    for text in (str(exc_info.value), " ".join(rejected)):
        assert [phrase for phrase in expected_phrases if phrase not in text] == [], text


@pytest.mark.parametrize(
    ("config", "ask", "expected"),
    [
        ({}, {"resources": {"VCPU": 9}}, {"kind": "resource", "resource": "VCPU"}),
        ({}, {"resources": {"VCPU": 5}}, {"kind": "resource", "resource": "VCPU", "name": "max_unit"}),
        ({}, CPU | {"zone": "az9"}, {"kind": "zone", "name": "az9"}),
        ({}, CPU | {"required_traits": ["SSD"]}, {"kind": "trait", "name": "SSD"}),
        ({}, CPU | {"ignore_hosts": ["a"]}, {"kind": "named", "name": "ignore_hosts"}),
        ({}, CPU | {"devices": [{}]}, {"kind": "device"}),
        ({}, build_group_request("affinity", scope="rack"), {"kind": "group", "name": "web"}),
        ({"pools": CEPH}, {"resources": {"DISK_GB": 51}}, {"kind": "pool"}),
        (
            {"filter_scheduler": {"max_io_ops_per_host": 0}},
            CPU,
            {"kind": "limit", "name": "max_io_ops_per_host"},
        ),
        (
            build_policy_config({"name": "ssd"}, "require"),
            CPU,
            {"kind": "tag", "name": "ssd", "source": "policy house-rule"},
        ),
    ],
)
def test_error_and_explain_carry_typed_rejections(config, ask, expected):
    fleet = InMemoryFleet({"name": "a", "inventory": {"VCPU": {"total": 8, "max_unit": 4}}}, **config)
    with pytest.raises(NoValidHost) as exc_info:
        fleet.place_instances("vm", **ask)
    explanation = fleet.call_method("explain", instances=["vm"], **ask)
    [reason] = explanation["rejected"]
    assert explanation["rejections"] == [expected | {"count": 1, "reason": reason}]
    assert exc_info.value.data["rejections"] == explanation["rejections"]


def test_rejection_names_pool_max_unit():
    limited_pool = build_pool("ceph", 0, "a") | {"inventory": {"DISK_GB": {"total": 500, "max_unit": 5}}}
    with pytest.raises(NoValidHost, match="max_unit"):
        InMemoryFleet(build_host("a"), pools=[limited_pool]).place_instances("vm", **DISK)


def test_rejection_of_affinity_request_names_group():
    with pytest.raises(NoValidHost, match="all 9 of affinity group web"):
        InMemoryFleet(build_host("a"), build_host("b")).place_instances(
            *"123456789", **build_group_request("affinity")
        )


def test_rejection_names_unknown_forced_host():
    with pytest.raises(NoValidHost, match="cmp-99"):
        InMemoryFleet(build_host("a"), build_host("b")).place_instances("vm", force_hosts=["cmp-99"], **CPU)
