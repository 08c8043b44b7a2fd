"""Filters, weights and claims on an in-memory fleet."""

from collections import Counter

import pytest

from steelyard.messages.errors import InvalidRequest, NoValidHost
from steelyard.nova.placement_client import Provider, ProviderUsage
from steelyard.nova.server_groups import AffinityConstraints
from steelyard.openstack.extra_specs_ops import matches_extra_spec

PROJECT_ID = "a" * 32
REBUILD_FIELDS = {"scheduler_hints": {"_nova_check_type": ["rebuild"]}}


def build_filter_config(*names):
    return f"[filter_scheduler]\nenabled_filters = {','.join(names)}\n"


@pytest.fixture
def three_host_factory(fleet_factory):
    def create_fleet(config=""):
        fleet = fleet_factory(config)
        for index, name in enumerate("abc"):
            fleet.add_host(name, free_ram_mb=65536 - 1024 * index)
        return fleet

    return create_fleet


@pytest.mark.parametrize(
    ("value", "requirement", "expected"),
    [
        ("kvm", "kvm", True),
        ("kvm", "KVM", False),
        ("8", "= 4", True),
        ("8", "== 4", False),
        ("8", "> 4", False),
        ("kvm", ">= 4", False),
        ("8", ">=", False),
        ("b", "s> a", True),
        ("['aes', 'vmx']", "<in> aes", True),
        ("['aes', 'vmx']", "<all-in> aes avx", False),
        ("b", "<or> a <or> b", True),
        ("<or>", "<or> a <or> b", False),
        ("", "", True),
    ],
)
def test_extra_spec_operators(value, requirement, expected):
    assert matches_extra_spec(value, requirement) is expected


def test_capabilities_and_image_properties(fleet_factory):
    fleet = fleet_factory()
    fleet.add_host(
        "a", cpu_info='{"maxphysaddr": {"bits": 46}}', hypervisor_version=8002000, stats={"rack": "r1"}
    )
    fleet.add_host("b", cpu_info='{"maxphysaddr": {"bits": 39}}', hypervisor_version=7000000)
    fleet.add_host("arm", supported_instances=[["aarch64", "kvm", "hvm"]])
    assert fleet.get_eligible_hosts(image={"hw_architecture": "aarch64"}) == ["arm"]
    assert fleet.get_eligible_hosts(image={"img_hv_requested_version": ">=8.2"}) == ["a"]
    assert fleet.get_eligible_hosts(image={"img_hv_requested_version": "==7"}) == ["b"]
    assert fleet.get_eligible_hosts(image={"hw_maxphysaddr_bits": 42}) == ["a"]
    assert fleet.get_eligible_hosts(specs={"hw:maxphysaddr_bits": "42"}) == ["a"]
    assert fleet.get_eligible_hosts(specs={"capabilities:rack": "r1"}) == ["a"]
    assert fleet.get_eligible_hosts(specs={"rack": "r2"}) == ["b"]


def test_forced_host_skips_filters_but_requested_host_does_not(fleet_factory):
    fleet = fleet_factory()
    fleet.add_host("Down", is_active=False)
    fleet.add_host("arm", supported_instances=[["aarch64", "kvm", "hvm"]])
    assert (
        fleet.get_eligible_hosts(force_hosts=["down"])
        == fleet.get_eligible_hosts(force_nodes=["Down"])
        == ["Down"]
    )
    assert fleet.get_eligible_hosts(force_hosts=["Down"], ignore_hosts=["DOWN"]) == []
    assert fleet.get_eligible_hosts(requested_destination={"host": "Down"}) == []
    assert fleet.get_eligible_hosts(force_hosts=["Down"], **REBUILD_FIELDS) == ["Down"]
    assert fleet.get_eligible_hosts(force_hosts=["arm"], **REBUILD_FIELDS) == []


def test_zone_match_is_case_insensitive(three_host_factory):
    fleet = three_host_factory()
    fleet.add_aggregate("a", availability_zone="east")
    fleet.add_aggregate("b", availability_zone="east")
    assert (
        fleet.get_eligible_hosts(availability_zone="east")
        == fleet.get_eligible_hosts(availability_zone="East")
        == ["a", "b"]
    )
    assert fleet.get_eligible_hosts(availability_zone="nova") == ["a", "b", "c"]


def test_tenant_isolation_reflects_aggregate_updates(three_host_factory):
    fleet = three_host_factory(build_filter_config("AggregateMultiTenancyIsolation"))
    assert fleet.get_eligible_hosts(project_id="other") == ["a", "b", "c"]
    fleet.add_aggregate("a", filter_tenant_id2=f"third, {PROJECT_ID}")
    assert fleet.get_eligible_hosts() == ["a", "b", "c"]
    assert fleet.get_eligible_hosts(project_id="other") == ["b", "c"]


def test_prefilters(three_host_factory):
    options = ("limit_tenants_to_placement_aggregate", "placement_aggregate_required_for_tenants")
    fleet = three_host_factory(
        "[scheduler]\nenable_isolated_aggregate_filtering = 1\n"
        + "".join(f"{option} = 1\n" for option in options)
    )
    fleet.add_aggregate("a", "b", filter_tenant_id=PROJECT_ID)
    fleet.add_aggregate("b", **{"trait:CUSTOM_X": "required"})
    assert fleet.get_eligible_hosts() == ["a"]
    assert fleet.get_eligible_hosts(specs={"trait:CUSTOM_X": "required"}) == ["a", "b"]
    with pytest.raises(NoValidHost):
        fleet.get_eligible_hosts(project_id="other")


def test_isolated_images(nova, three_host_factory):
    config = build_filter_config("IsolatedHostsFilter") + "isolated_hosts = a\n"
    assert three_host_factory(config).get_eligible_hosts() == ["b", "c"]
    assert three_host_factory(
        f"{config}isolated_images = {nova.build_spec().image.id}"
    ).get_eligible_hosts() == ["a"]


async def test_capacity_comes_from_placement_and_weight_from_compute_node(fleet_factory):
    fleet = fleet_factory("[filter_scheduler]\nweight_classes = nova.scheduler.weights.ram.RAMWeigher")
    fleet.add_host("light", free_ram_mb=60000, capacity_mb=8192)
    fleet.add_host("heavy", free_ram_mb=1000)
    fleet.add_host("disabled", traits=["COMPUTE_STATUS_DISABLED"])
    assert await fleet.place_instances(3) == ["light", "light", "heavy"]


async def test_partially_fitting_request_allocates_nothing(fleet_factory):
    fleet = fleet_factory()
    fleet.add_host("a", capacity_mb=8192)
    assert await fleet.place_instances(3) is None
    assert await fleet.place_instances(2) == ["a", "a"]
    assert await fleet.place_instances(1) is None


async def test_claim_affects_weight_until_placement_reports_release(three_host_factory):
    fleet = three_host_factory()
    assert await fleet.place_instances() == ["a"]
    (host,) = fleet.host_manager.get_hosts_by_name("a")
    fleet.host_manager.end_claim(host, next(iter(host.claims)), claimed_at=1.0)
    assert await fleet.place_instances() == ["b"]
    ((root, provider),) = host.providers.items()
    released = {name: ProviderUsage(usage.capacity, 0) for name, usage in provider.resources.items()}
    fleet.host_manager.update_provider_tree(root, {root: Provider(released, provider.traits, root)})
    assert await fleet.place_instances() == ["a"]


@pytest.mark.parametrize(
    ("values", "expected_host"), [(["3"], "c"), (["3", "0.5"], "a"), (["3", "much"], "a"), (["nan"], "a")]
)
async def test_minimum_aggregate_multiplier_applies(three_host_factory, values, expected_host):
    fleet = three_host_factory()
    for value in values:
        fleet.add_aggregate("c", ram_weight_multiplier=value, cpu_weight_mulitplier="9")
    assert await fleet.place_instances() == [expected_host]


async def test_aggregate_can_raise_instance_limit(three_host_factory):
    fleet = three_host_factory(
        build_filter_config("AggregateNumInstancesFilter") + "max_instances_per_host = 1"
    )
    fleet.add_aggregate("c", max_instances_per_host="3")
    assert await fleet.place_instances(6) is None
    assert sorted(await fleet.place_instances(5)) == ["a", "b", "c", "c", "c"]


@pytest.mark.parametrize(
    ("affinity", "count", "expected_hosts"),
    [
        (AffinityConstraints("affinity"), 2, "aa"),
        (AffinityConstraints("affinity", affinity_hosts=frozenset("c")), 2, "cc"),
        (AffinityConstraints("anti-affinity", Counter("a")), 2, "bc"),
        (AffinityConstraints("anti-affinity", Counter("a")), 3, None),
        (AffinityConstraints("anti-affinity", Counter("aabc"), max_per_host=2), 2, "bc"),
        (AffinityConstraints("anti-affinity", Counter("abc"), current_hosts=frozenset("c")), 1, "c"),
        (AffinityConstraints("soft-affinity", Counter("c")), 1, "c"),
        (AffinityConstraints("soft-anti-affinity", Counter("a")), 1, "b"),
        (AffinityConstraints(same_hosts=frozenset("bc"), different_hosts=frozenset("b")), 1, "c"),
        (AffinityConstraints(same_hosts=frozenset()), 1, None),
    ],
)
async def test_affinity_constraints(three_host_factory, affinity, count, expected_hosts):
    assert await three_host_factory().place_instances(count, affinity) == (
        expected_hosts and list(expected_hosts)
    )


async def test_move_crosses_cells_only_if_allowed_and_required(fleet_factory):
    fleet = fleet_factory()
    cell = {"uuid": fleet.add_host("near", capacity_mb=4096, free_ram_mb=1).node.cell_uuid}
    fleet.add_host("far", cell="cell2")
    assert await fleet.place_instances(2, requested_destination={"cell": cell}) is None
    cross_cell_destination = {"cell": cell, "allow_cross_cell_move": True}
    assert await fleet.place_instances(2, requested_destination=cross_cell_destination) == ["near", "far"]


async def test_new_host_inherits_no_state_from_removed_host(three_host_factory):
    fleet = three_host_factory()
    assert fleet.get_eligible_hosts() == ["a", "b", "c"]
    fleet.host_manager.remove_nodes([host.node.uuid for host in fleet.host_manager.get_hosts_by_name("a")])
    fleet.add_host("new", is_active=False)
    assert fleet.get_eligible_hosts() == ["b", "c"]
    assert await fleet.place_instances() == ["b"]


@pytest.mark.parametrize(
    ("affinity", "host_names", "expected"),
    [
        (AffinityConstraints("anti-affinity", Counter("a")), "bc", False),
        (AffinityConstraints("anti-affinity", Counter("a")), "ba", True),
        (AffinityConstraints("anti-affinity", Counter("a"), max_per_host=2), "a", False),
        (AffinityConstraints("anti-affinity", Counter("a"), max_per_host=2), "aa", True),
        (AffinityConstraints("affinity", affinity_hosts=frozenset("a")), "aa", False),
        (AffinityConstraints("affinity", affinity_hosts=frozenset("ab")), "a", True),
        (AffinityConstraints("affinity", affinity_hosts=frozenset("ab"), has_listed_hosts=True), "a", False),
    ],
)
def test_group_violation_is_detected(affinity, host_names, expected):
    assert affinity.is_violated_by(host_names) is expected


@pytest.mark.parametrize(
    ("hints", "expected_hosts"),
    [
        ({}, "ab"),
        ({"query": ['[">=", "$free_ram_mb", 2048]']}, "a"),
        ({"query": ['["and", ["in", "$host", "a", "b"], ["=", "$stats.rack", "r2"]]']}, "b"),
        ({"query": ['["not", ["=", "$hypervisor_hostname", "a"]]']}, "b"),
        ({"query": ['["=", "$unknown", 1]']}, ""),
        ({"query": ['["<", "$host", 1]']}, ""),
        ({"build_near_host_ip": ["10.0.1.77"]}, "b"),
        ({"build_near_host_ip": ["10.0.1.77"], "cidr": ["/16"]}, "ab"),
        ({"build_near_host_ip": ["fd00::1"], "cidr": ["/64"]}, ""),
    ],
)
def test_json_and_cidr_hints(fleet_factory, hints, expected_hosts):
    fleet = fleet_factory(build_filter_config("JsonFilter", "SimpleCIDRAffinityFilter"))
    fleet.add_host("a", host_ip="10.0.0.1")
    fleet.add_host("b", host_ip="10.0.1.1", free_ram_mb=1024, stats={"rack": "r2"})
    assert fleet.get_eligible_hosts(scheduler_hints=hints) == list(expected_hosts)


@pytest.mark.parametrize(
    ("hints", "expected_text"),
    [
        ({"query": ["free_ram_mb > 1"]}, "not a JSON array"),
        ({"query": ['["or", [["="], 1]]']}, "must start with"),
        ({"query": ['["=", "$service.disabled", false]']}, "variable .service"),
        ({"query": [f'["in"{", 1" * 2000}]']}, "exceeds"),
        ({"build_near_host_ip": ["10.0.1.77"], "cidr": ["24"]}, "cidr"),
    ],
)
def test_malformed_hint_is_rejected(fleet_factory, hints, expected_text):
    fleet = fleet_factory(build_filter_config("JsonFilter", "SimpleCIDRAffinityFilter"))
    with pytest.raises(InvalidRequest, match=expected_text):
        fleet.get_eligible_hosts(scheduler_hints=hints)


@pytest.mark.parametrize(
    ("options", "aggregate_multiplier", "expected_host"),
    [
        ("image_props_weight_multiplier = 1", None, "c"),
        ("image_props_weight_multiplier = -1", None, "a"),
        ("image_props_weight_multiplier = 1", "0", "b"),
        ("image_props_weight_multiplier = 1\nimage_props_weight_setting = os_distro=2, bad", None, "b"),
    ],
)
async def test_image_properties_weigher(three_host_factory, options, aggregate_multiplier, expected_host):
    fleet = three_host_factory(f"[filter_scheduler]\n{options}")
    index = fleet.host_manager.image_properties
    index.replace_counts("a", [("a", "image_os_distro", "debian", 9)])
    rows = [
        ("a", "image_os_distro", "windows", 9),
        ("b", "image_os_distro", "debian", 2),
        ("c", "image_hw_boot_menu", "yes", 2),
        ("c", "image_architecture", "x86_64", 1),
    ]
    index.replace_counts("abc", rows)
    if aggregate_multiplier:
        fleet.add_aggregate("c", image_props_weight_multiplier=aggregate_multiplier)
    image = {"os_distro": "debian", "hw_boot_menu": True}
    assert await fleet.place_instances(image=image) == [expected_host]


@pytest.mark.parametrize(("packing", "large_count"), [("none", 0), ("defrag", 2)])
async def test_defrag_keeps_capacity_for_large_flavor(fleet_factory, packing, large_count):
    fleet = fleet_factory(f"[scheduler]\npacking = {packing}")
    for name in "abcd":
        fleet.add_host(name)
    large_flavor = {"vcpus": 16, "memory_mb": 65536}
    assert await fleet.place_instances(flavor=large_flavor)
    for _ in range(6):
        assert await fleet.place_instances()
    results = [await fleet.place_instances(flavor=large_flavor) for _ in range(3)]
    assert sum(map(bool, results)) == large_count
