"""Nova's unpatched SchedulerAPI against the replacement."""

import itertools
import json
import time
import uuid

import pytest

from tests.benchmarks import nova_peer as peer
from tests.benchmarks.nova_schedulers import execute_sql, get_log_path, run_steelyard_scheduler
from tests.nova_integration import heterogeneous_hosts as fleet
from tests.nova_integration.placement_api import (
    call_placement,
    claim_resources,
    get_allocations,
    get_selection_allocations,
)

NOT_ENOUGH_HOSTS_MESSAGE = "There are not enough hosts available."
MEDIUM_RESOURCES = {"VCPU": 2, "MEMORY_MB": 4096, "DISK_GB": 20}
HOST, OTHER_HOST = fleet.format_host_names(20, 21)


def wait_until(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def fill_memory(stack, host, remaining_mb=0):
    """Claim all but `remaining_mb` of the host's memory directly in Placement, and return the consumer."""
    provider_path, filler_consumer = f"/resource_providers/{fleet.make_uuid(host)}", str(uuid.uuid4())
    total = call_placement(stack, "GET", f"{provider_path}/inventories/MEMORY_MB")["total"] - 512
    free = total - call_placement(stack, "GET", f"{provider_path}/usages")["usages"]["MEMORY_MB"]
    claim_resources(stack, filler_consumer, {fleet.make_uuid(host): {"MEMORY_MB": free - remaining_mb}})
    return filler_consumer


def test_each_instance_is_claimed_and_alternates_are_claimable(stack, steelyard_conductor):
    spec, instances = request = steelyard_conductor.build_request(3, group=("anti-affinity", {}))
    selections = steelyard_conductor.select_destinations(request)
    selected_hosts = {row[0].service_host for row in selections}
    assert len(selected_hosts) == 3
    for instance, (first, *alternates) in zip(instances, selections, strict=True):
        assert (
            get_allocations(stack, instance)
            == get_selection_allocations(first)
            == {fleet.make_uuid(first.service_host): MEDIUM_RESOURCES}
        )
        assert call_placement(stack, "GET", f"/allocations/{instance}")["project_id"] == spec.project_id
        assert first.limits.to_dict() == {}
        assert [selection.cell_uuid for selection in alternates] == [first.cell_uuid] * 2
        assert selected_hosts.isdisjoint(selection.service_host for selection in alternates)

    from nova.scheduler import utils
    from nova.scheduler.client.report import SchedulerReportClient

    alternate = selections[0][1]
    peer.release_claims(stack, instances[:1])
    arguments = json.loads(alternate.allocation_request), alternate.allocation_request_version
    assert utils.claim_resources(
        steelyard_conductor.client.create_context(), SchedulerReportClient(), spec, instances[0], *arguments
    )
    assert get_allocations(stack, instances[0]) == {alternate.compute_node_uuid: MEDIUM_RESOURCES}


def test_child_providers_are_allocated_and_mapped(stack, steelyard_conductor, assert_rejected):
    port = steelyard_conductor.objects.RequestGroup(
        requester_id="port", resources={"VGPU": 2}, required_traits={"CUSTOM_BIG_GPU"}
    )
    (row,) = steelyard_conductor.select_destinations(
        steelyard_conductor.build_request(requested_resources=[port])
    )
    assert len(row) == 2
    for selection in row:
        assert json.loads(selection.allocation_request)["mappings"]["port"] == [
            fleet.make_uuid(f"{selection.service_host}_gpu1")
        ]
    small_request_fields = {
        "specs": {"resources:VGPU": "1"},
        "flavor": {"vcpus": 1, "memory_mb": 512, "root_gb": 1},
    }
    assert (
        assert_rejected(steelyard_conductor.build_request(15, **small_request_fields))
        == NOT_ENOUGH_HOSTS_MESSAGE
    )
    assert set(steelyard_conductor.select_hosts(14, **small_request_fields)) == set(fleet.VGPU_HOSTS)


def test_port_groups_use_same_subtree(steelyard_conductor):
    """A group with no resources ties the other to a provider with its trait."""
    group = steelyard_conductor.objects.RequestGroup
    groups = [
        group(requester_id="anchor", resources={}, required_traits={"CUSTOM_BIG_GPU"}),
        group(requester_id="gpu", resources={"VGPU": 1}),
    ]
    params = steelyard_conductor.objects.RequestLevelParams(same_subtree=[["anchor", "gpu"]])
    ((first, *_),) = steelyard_conductor.select_destinations(
        steelyard_conductor.build_request(requested_resources=groups, request_level_params=params)
    )
    mappings = json.loads(first.allocation_request)["mappings"]
    assert mappings["anchor"] == mappings["gpu"] == [fleet.make_uuid(f"{first.service_host}_gpu1")]


def test_unsupported_request_is_rejected_with_reason(steelyard_conductor, assert_rejected):
    assert (
        assert_rejected(steelyard_conductor.build_request(specs={"capabilities:limits": "1"}))
        == "This scheduler does not support the extra spec capabilities:limits."
    )
    assert (
        assert_rejected(steelyard_conductor.build_request(force_hosts=["no-such-host"]))
        == NOT_ENOUGH_HOSTS_MESSAGE
    )


def test_other_versions_and_methods_fail_as_in_nova(steelyard_conductor):
    import oslo_messaging

    for version, method, name in (
        ("4.6", "select_destinations", "UnsupportedVersion"),
        ("4.5", "x", "NoSuchMethod"),
    ):
        with pytest.raises(oslo_messaging.RemoteError) as raised:
            steelyard_conductor.api.client.prepare(version=version, version_cap=version).call(
                steelyard_conductor.client.create_context(), method
            )
        assert raised.value.exc_type == name


def test_evacuation_preserves_claims_on_down_hosts(stack, steelyard_conductor):
    _, (instance,) = request = steelyard_conductor.build_request(ignore_hosts=[HOST])
    sources = {
        fleet.make_uuid(HOST): MEDIUM_RESOURCES,
        fleet.make_uuid(fleet.FORCED_DOWN_HOST): MEDIUM_RESOURCES,
    }
    claim_resources(stack, instance, sources)
    ((first, *_),) = steelyard_conductor.select_destinations(request)
    assert first.service_host not in (HOST, fleet.FORCED_DOWN_HOST)
    assert get_allocations(stack, instance) == sources | get_selection_allocations(first)
    assert steelyard_conductor.select_destinations(request)[0][0].service_host == first.service_host
    assert get_allocations(stack, instance) == sources | get_selection_allocations(first)


@pytest.mark.parametrize(
    "specs", [{}, {"resources1:VGPU": "1", "resources2:VGPU": "2", "group_policy": "isolate"}]
)
def test_duplicate_request_is_idempotent(stack, steelyard_conductor, specs):
    request = steelyard_conductor.build_request(2, specs=specs)
    first_response, second_response = (
        [json.loads(row[0].allocation_request) for row in steelyard_conductor.select_destinations(request)]
        for _ in range(2)
    )
    assert second_response == first_response
    for instance, allocation_request in zip(request[1], first_response, strict=True):
        assert call_placement(stack, "GET", f"/allocations/{instance}")["consumer_generation"] == 1
        assert get_allocations(stack, instance).keys() == allocation_request["allocations"].keys()


def test_group_includes_members_with_only_a_claim(stack, steelyard_conductor):
    (building_instance,) = steelyard_conductor.build_request()[1]
    claim_resources(stack, building_instance, {fleet.make_uuid(HOST): MEDIUM_RESOURCES})
    assert steelyard_conductor.select_hosts(2, group=("affinity", {building_instance: None})) == [HOST, HOST]


def test_host_filled_by_another_client_is_skipped(stack, steelyard_conductor):
    request = steelyard_conductor.build_request()
    selections = steelyard_conductor.select_destinations(request)
    steelyard_conductor.delete_instances(request[1], selections)
    time.sleep(1)  # The cast triggers a refresh of that host.
    best_host = selections[0][0].service_host
    filler_consumer = fill_memory(stack, best_host)
    try:
        assert steelyard_conductor.select_hosts() != [best_host]
    finally:
        peer.release_claims(stack, [filler_consumer])


def test_externally_released_capacity_is_detected_before_rejection(stack, conductor, assert_rejected):
    filler_consumer = fill_memory(stack, HOST)
    with run_steelyard_scheduler(stack):
        assert assert_rejected(conductor.build_request(force_hosts=[HOST])) == NOT_ENOUGH_HOSTS_MESSAGE
        peer.release_claims(stack, [filler_consumer])
        assert conductor.select_hosts(force_hosts=[HOST]) == [HOST]
        vgpu_request_fields = {"specs": {"resources:VGPU": "2"}}
        assert len(conductor.select_hosts(8, **vgpu_request_fields)) == 8
        conductor.release_all_instances()
        assert len(conductor.select_hosts(8, **vgpu_request_fields)) == 8


def test_released_claims_do_not_count_toward_instance_limit(stack, conductor, assert_rejected):
    destination_fields = {
        "requested_destination": conductor.build_destination(host=fleet.INSTANCE_LIMIT_HOST)
    }
    with run_steelyard_scheduler(
        stack, "[filter_scheduler]\nenabled_filters=NumInstancesFilter\nmax_instances_per_host=51"
    ):
        assert conductor.select_hosts(**destination_fields) == [fleet.INSTANCE_LIMIT_HOST]
        assert assert_rejected(conductor.build_request(**destination_fields)) == NOT_ENOUGH_HOSTS_MESSAGE
        conductor.release_all_instances()
        assert conductor.select_hosts(**destination_fields) == [fleet.INSTANCE_LIMIT_HOST]


@pytest.mark.parametrize(
    ("update_clause", "revert_clause"),
    [
        ("disabled = 1", "disabled = 0"),
        ("forced_down = 1", "forced_down = 0"),
        ("last_seen_up = '2001-01-01'", "last_seen_up = UTC_TIMESTAMP()"),
    ],
)
def test_service_status_change_applies_immediately(
    stack, steelyard_conductor, assert_rejected, update_clause, revert_clause
):
    destination_fields = {"requested_destination": steelyard_conductor.build_destination(host=HOST)}
    execute_sql(stack, f"UPDATE nova_cell1.services SET {update_clause} WHERE host = %s", HOST)
    try:
        assert (
            assert_rejected(steelyard_conductor.build_request(**destination_fields))
            == NOT_ENOUGH_HOSTS_MESSAGE
        )
    finally:
        execute_sql(stack, f"UPDATE nova_cell1.services SET {revert_clause} WHERE host = %s", HOST)
    assert steelyard_conductor.select_hosts(**destination_fields) == [HOST]


def test_trait_removal_applies_immediately(stack, steelyard_conductor):
    provider_path = f"/resource_providers/{fleet.make_uuid(fleet.format_host_name(34))}"
    traits = call_placement(stack, "GET", f"{provider_path}/traits")["traits"]
    fleet.update_provider(
        stack, provider_path, "traits", [trait for trait in traits if trait != "CUSTOM_LICENSED"]
    )
    try:
        request = {"specs": {"trait:CUSTOM_LICENSED": "required"}, "group": ("soft-anti-affinity", {})}
        assert steelyard_conductor.select_hosts(3, **request) == fleet.format_host_names(35) * 3
    finally:
        fleet.update_provider(stack, provider_path, "traits", traits)


def test_compute_node_row_is_polled_in_background(stack, steelyard_conductor):
    def select_best_host():
        request = steelyard_conductor.build_request(
            group=("affinity", dict.fromkeys(map(fleet.make_uuid, "ab")))
        )
        request[0].instance_group.hosts = fleet.IDENTICAL_HOSTS
        selections = steelyard_conductor.select_destinations(request)
        steelyard_conductor.delete_instances(request[1], selections)
        return selections[0][0].service_host

    ((stats,),) = execute_sql(
        stack, "SELECT stats FROM nova_cell1.compute_nodes WHERE host = %s", fleet.IDENTICAL_HOSTS[0]
    )
    for failing_host, healthy_host in (fleet.IDENTICAL_HOSTS, fleet.IDENTICAL_HOSTS[::-1]):
        fleet.update_node(stack, failing_host, stats='{"failed_builds": "1"}')
        try:
            wait_until(
                lambda healthy_host=healthy_host: all(select_best_host() == healthy_host for _ in range(12))
            )
        finally:
            fleet.update_node(stack, failing_host, stats=stats)


def test_casts_update_aggregates_and_instances(stack, conductor, assert_rejected):
    objects, api, context = conductor.objects, conductor.api, conductor.client.create_context()
    rack = objects.Aggregate(
        id=99, uuid=str(uuid.uuid4()), name="rack", hosts=[HOST], metadata={"rack": "r1"}
    )
    instance = objects.Instance(uuid=str(uuid.uuid4()))
    rack_fields, same_host_fields = {"specs": {"rack": "r1"}}, {"hints": {"same_host": [instance.uuid]}}
    with run_steelyard_scheduler(
        stack, "[filter_scheduler]\nenabled_filters=AggregateInstanceExtraSpecsFilter,SameHostFilter"
    ):
        api.update_aggregates(context, [rack])
        assert conductor.select_hosts(**rack_fields) == [HOST]
        api.delete_aggregate(context, rack)
        assert assert_rejected(conductor.build_request(**rack_fields)) == NOT_ENOUGH_HOSTS_MESSAGE
        api.update_instance_info(context, HOST, objects.InstanceList(objects=[instance]))
        assert conductor.select_hosts(**same_host_fields) == [HOST]
        api.sync_instance_info(context, HOST, [])
        api.sync_instance_info(context, OTHER_HOST, [instance.uuid])
        assert conductor.select_hosts(**same_host_fields) == [OTHER_HOST]
        api.delete_instance_info(context, OTHER_HOST, instance.uuid)
        assert assert_rejected(conductor.build_request(**same_host_fields)) == NOT_ENOUGH_HOSTS_MESSAGE
    assert "cast_dropped" not in get_log_path(stack, "steelyard").read_text()


def test_disabled_cell_accepts_only_intra_cell_moves(stack, conductor, assert_rejected):
    execute_sql(stack, "UPDATE nova_api.cell_mappings SET disabled = 1 WHERE id = 2")
    try:
        with run_steelyard_scheduler(stack):
            assert (
                assert_rejected(conductor.build_request(availability_zone="north"))
                == NOT_ENOUGH_HOSTS_MESSAGE
            )
            assert (
                conductor.select_hosts(requested_destination=conductor.build_destination("nova_cell2"))[0]
                in fleet.CELL2_HOSTS
            )
    finally:
        execute_sql(stack, "UPDATE nova_api.cell_mappings SET disabled = 0")


def test_host_is_eligible_only_after_cell_mapping(stack, conductor, assert_rejected):
    execute_sql(stack, "DELETE FROM nova_api.host_mappings WHERE host = %s", HOST)
    with run_steelyard_scheduler(stack):
        try:
            assert assert_rejected(conductor.build_request(force_hosts=[HOST])) == NOT_ENOUGH_HOSTS_MESSAGE
        finally:
            execute_sql(stack, "INSERT INTO nova_api.host_mappings (cell_id, host) VALUES (1, %s)", HOST)
        assert conductor.select_hosts(force_hosts=[HOST]) == [HOST]


def test_disk_is_claimed_on_sharing_provider(stack, steelyard_conductor):
    provider_path = f"/resource_providers/{fleet.make_uuid('ceph')}"
    call_placement(stack, "POST", "/resource_providers", {"uuid": fleet.make_uuid("ceph"), "name": "ceph"})
    fleet.update_provider(stack, provider_path, "inventories", {"DISK_GB": {"total": 100_000}})
    fleet.update_provider(stack, provider_path, "traits", ["MISC_SHARES_VIA_AGGREGATE"])
    fleet.update_provider(stack, provider_path, "aggregates", [fleet.make_uuid("favoured")])
    try:
        _, (instance,) = request = steelyard_conductor.build_request(flavor={"root_gb": 50_000})
        assert (
            steelyard_conductor.select_destinations(request)[0][0].service_host
            in fleet.AGGREGATES["favoured"][0]
        )
        assert get_allocations(stack, instance)[fleet.make_uuid("ceph")] == {"DISK_GB": 50_000}
        destination = steelyard_conductor.build_destination(host=fleet.format_host_name(24))
        assert steelyard_conductor.select_hosts(
            flavor={"root_gb": 50_000}, requested_destination=destination
        ) == fleet.format_host_names(24)
    finally:
        steelyard_conductor.release_all_instances()
        call_placement(stack, "DELETE", provider_path)


def test_pinned_claims_count_until_reported_or_released(stack, conductor):
    from nova.exception import NoValidHost

    host = fleet.format_host_name(fleet.PINNING_HOST_INDEX)
    fields = {
        "specs": {"hw:cpu_policy": "dedicated"},
        "flavor": {"vcpus": 3, "memory_mb": 512, "root_gb": 1},
        "requested_destination": conductor.build_destination(host=host),
    }

    def fill_host():
        """Place guests until one is refused, and check that nova-compute would accept exactly those."""
        compute_host = fleet.load_compute_host(stack, host)
        for count in itertools.count():
            spec, _ = request = conductor.build_request(**fields)
            arguments = spec.numa_topology, spec.pci_requests, None
            try:
                conductor.select_destinations(request)
            except NoValidHost:
                assert not compute_host.claim_hardware(*arguments)
                return count, compute_host.topology
            assert compute_host.claim_hardware(*arguments)

    empty_topology = fleet.load_compute_host(stack, host).topology
    with run_steelyard_scheduler(stack, "[filter_scheduler]\nenabled_filters=NUMATopologyFilter"):
        # Each cell has 5 dedicated CPUs, so Placement alone would accept a third guest.
        assert fill_host()[0] == 2
        conductor.release_all_instances()
        count, full_topology = fill_host()
        assert count == 2
        try:
            fleet.update_node(stack, host, numa_topology=full_topology._to_json())
            assert fill_host()[0] == 0
        finally:
            fleet.update_node(stack, host, numa_topology=empty_topology._to_json())
        assert conductor.select_hosts(**fields) == [host]
