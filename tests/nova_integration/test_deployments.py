"""Settings like the defaults of deployment tools, routed networks and bare metal."""

import json
import subprocess
import uuid
from contextlib import ExitStack

import pytest

from tests.benchmarks import nova_peer as peer
from tests.benchmarks.nova_schedulers import (
    STEELYARD_COMMAND,
    build_config_options,
    execute_sql,
    run_nova_scheduler,
    run_steelyard_scheduler,
)
from tests.nova_integration import heterogeneous_hosts as fleet
from tests.nova_integration.placement_api import call_placement
from tests.nova_integration.placement_proxy import PASSWORD

BASE_FILTERS = (
    "ComputeFilter,ComputeCapabilitiesFilter,ImagePropertiesFilter,"
    "ServerGroupAntiAffinityFilter,ServerGroupAffinityFilter"
)
# Each of these is formatted with the stack's addresses, and gets Keystone credentials appended.
DEPLOYMENT_CONFIGS = {
    "kolla-ansible": """
[DEFAULT]
transport_url = rabbit://{login}@{broker},{login}@{broker}//
[oslo_messaging_rabbit]
rabbit_quorum_queue = true
use_queue_manager = true
[api_database]
max_retries = -1
[filter_scheduler]
track_instance_changes = false
[scheduler]
max_attempts = 10
discover_hosts_in_cells_interval = -1
[placement]
cafile =
valid_interfaces = internal
""",
    "openstack-ansible": """
[DEFAULT]
transport_url = rabbit://{login}@{broker}//?ssl=0
[oslo_messaging_rabbit]
rabbit_quorum_queue = True
rabbit_quorum_delivery_limit = 0
rabbit_qos_prefetch_count = 1
[api_database]
connection = {api_database}?charset=utf8
[filter_scheduler]
enabled_filters = {filters},AggregateNumInstancesFilter,AggregateIoOpsFilter,NUMATopologyFilter
host_subset_size = 10
max_io_ops_per_host = 10
[scheduler]
max_attempts = 5
discover_hosts_in_cells_interval = 60
[placement]
insecure = False
""",
    "openstack-helm": """
[DEFAULT]
cpu_allocation_ratio = 3.0
[oslo_messaging_rabbit]
rabbit_ha_queues = true
[scheduler]
max_attempts = 10
workers = 1
[placement]
auth_version = v3
""",
    "nova-operator": """
[oslo_messaging_rabbit]
rabbit_quorum_queue = true
amqp_durable_queues = true
amqp_auto_delete = true
[api_database]
connection = {api_database}?read_default_file={option_file}
[filter_scheduler]
available_filters = nova.scheduler.filters.all_filters
enabled_filters = {filters},AggregateInstanceExtraSpecsFilter,SameHostFilter,DifferentHostFilter,
    PciPassthroughFilter,NUMATopologyFilter
shuffle_best_same_weighed_hosts = true
[scheduler]
max_attempts = 10
enable_isolated_aggregate_filtering = true
image_metadata_prefilter = true
limit_tenants_to_placement_aggregate = true
query_placement_for_image_type_support = true
query_placement_for_routed_network_aggregates = true
[workarounds]
disable_fallback_pcpu_query = true
""",
}
ROUTED_CONFIG = "[scheduler]\nquery_placement_for_routed_network_aggregates = true\n"


def build_service_config(proxy):
    return "".join(
        f"[{section}]\nauth_type = password\nauth_url = {proxy.url}/v3\nendpoint_override =\n"
        f"username = nova\npassword = {PASSWORD}\nuser_domain_name = Default\nproject_id = service\n"
        for section in ("placement", "neutron")
    )


def run_check(stack, config):
    command = [STEELYARD_COMMAND, "nova-scheduler", *build_config_options(stack, config), "--check", "--json"]
    return json.loads(subprocess.run(command, capture_output=True, timeout=120).stdout)


def delete_scheduler_queue(stack):
    with peer.connect_broker(stack) as broker:
        broker.channel().queue_delete("scheduler")


def build_network_requests(conductor, *networks):
    objects = conductor.objects
    return objects.NetworkRequestList(objects=[objects.NetworkRequest(**fields) for fields in networks])


@pytest.mark.parametrize("tool", DEPLOYMENT_CONFIGS)
def test_scheduler_starts_and_serves_with_tool_defaults(stack, conductor, placement_proxy, tmp_path, tool):
    (tmp_path / "my.cnf").write_text("[client]\n")
    config = build_service_config(placement_proxy) + DEPLOYMENT_CONFIGS[tool].format(
        login=f"{peer.ACCOUNT}:{peer.ACCOUNT}",
        broker=f"{peer.LOOPBACK}:{stack.get_port('amqp')}",
        api_database=stack.get_database_url("nova_api"),
        option_file=tmp_path / "my.cnf",
        filters=BASE_FILTERS,
    )
    report = run_check(stack, config)
    assert (report["refused_settings"], report["unreachable"]) == ([], [])
    networks = build_network_requests(conductor, {"network_id": str(uuid.uuid4())})
    delete_scheduler_queue(stack)
    try:
        with run_steelyard_scheduler(stack, config):
            for specs in ({}, {"hw:cpu_policy": "dedicated", "hw:mem_page_size": "large"}):
                assert len(conductor.select_hosts(2, specs=specs, requested_networks=networks)) == 2
    finally:
        delete_scheduler_queue(stack)


@pytest.mark.parametrize("run_scheduler", [run_nova_scheduler, run_steelyard_scheduler])
def test_routed_networks_restrict_hosts_to_segments(
    stack, conductor, placement_proxy, assert_rejected, run_scheduler
):
    routed_network, plain_network, bound_port, deferred_port = (str(uuid.uuid4()) for _ in range(4))
    subnet_ids = {name: str(uuid.uuid4()) for name in ("packed", "favoured")}
    for name, subnet_id in subnet_ids.items():
        placement_proxy.subnets[subnet_id] = {"network_id": routed_network, "segment_id": subnet_id}
        call_placement(stack, "POST", "/resource_providers", {"uuid": subnet_id, "name": subnet_id})
        fleet.update_provider(
            stack, f"/resource_providers/{subnet_id}", "aggregates", [fleet.make_uuid(name)]
        )
    placement_proxy.subnets[str(uuid.uuid4())] = {"network_id": plain_network, "segment_id": None}
    placement_proxy.ports = {
        bound_port: {"network_id": routed_network, "fixed_ips": [{"subnet_id": subnet_ids["favoured"]}]},
        deferred_port: {"network_id": routed_network, "fixed_ips": []},
    }

    def build_request(count, *networks):
        requested_networks = build_network_requests(conductor, *networks)
        return conductor.build_request(
            count, group=("anti-affinity", {}), requested_networks=requested_networks
        )

    def assert_hosts(expected_indices, *networks):
        assert_rejected(build_request(len(expected_indices) + 1, *networks))
        context, request = conductor.client.create_context(), build_request(len(expected_indices), *networks)
        selections = conductor.api.select_destinations(context, *request, True, True)
        assert sorted(row[0].service_host for row in selections) == fleet.format_host_names(*expected_indices)
        conductor.delete_instances(request[1], selections)

    # Nova reads ports with the caller's token.
    conductor.client.auth_token = placement_proxy.token
    try:
        with run_scheduler(
            stack,
            ROUTED_CONFIG
            + build_service_config(placement_proxy)
            + f"[neutron]\nendpoint_override = {placement_proxy.url}",
        ):
            assert_hosts((20, 22, 23, 24), {"network_id": routed_network}, {"network_id": plain_network})
            assert_hosts((20, 22, 23, 24), {"port_id": deferred_port})
            assert_hosts((23, 24), {"port_id": bound_port}, {"network_id": routed_network})
            assert conductor.select_destinations(build_request(10, {"network_id": plain_network}))
            fleet.update_provider(stack, f"/resource_providers/{subnet_ids['favoured']}", "aggregates", [])
            assert_rejected(build_request(1, {"port_id": bound_port}))
    finally:
        conductor.client.auth_token = None


def test_bare_metal_node_is_cached_and_claimed_without_query(
    stack, conductor, placement_proxy, assert_rejected
):
    host, node_uuid = fleet.format_host_name(20), str(uuid.uuid4())
    zero_columns = (
        "vcpus",
        "vcpus_used",
        "memory_mb",
        "memory_mb_used",
        "local_gb",
        "local_gb_used",
        "free_disk_gb",
    )
    specs = {f"resources:{name}": "0" for name in ("VCPU", "MEMORY_MB", "DISK_GB")} | {
        "resources:CUSTOM_METAL": "1"
    }
    usable_host_count = run_check(stack, "")["usable_hosts"]
    with ExitStack() as cleanup:
        call_placement(stack, "PUT", "/resource_classes/CUSTOM_METAL")
        call_placement(stack, "POST", "/resource_providers", {"uuid": node_uuid, "name": node_uuid})
        cleanup.callback(call_placement, stack, "DELETE", f"/resource_providers/{node_uuid}")
        cleanup.callback(conductor.release_all_instances)
        fleet.update_provider(
            stack, f"/resource_providers/{node_uuid}", "inventories", {"CUSTOM_METAL": {"total": 1}}
        )
        fleet.update_provider(stack, f"/resource_providers/{node_uuid}", "traits", list(peer.TRAITS))
        fleet.insert_row(
            stack,
            "nova_cell1.compute_nodes",
            **dict.fromkeys((*zero_columns, "deleted", "hypervisor_version"), 0),
            **dict.fromkeys(("uuid", "hypervisor_hostname"), node_uuid),
            host=host,
            hypervisor_type="ironic",
            cpu_info="",
            supported_instances='[["x86_64", "baremetal", "hvm"]]',
        )
        cleanup.callback(
            execute_sql, stack, "DELETE FROM nova_cell1.compute_nodes WHERE uuid = %s", node_uuid
        )
        assert run_check(stack, "")["usable_hosts"] == usable_host_count + 1
        with run_steelyard_scheduler(stack, placement_proxy.config):
            placement_proxy.calls.clear()
            request = conductor.build_request(specs=specs)
            selections = conductor.select_destinations(request)
            assert (selections[0][0].nodename, placement_proxy.list_calls_except_verification()) == (
                node_uuid,
                ["POST /allocations"],
            )
            assert_rejected(conductor.build_request(specs=specs))
            conductor.delete_instances(request[1], selections)
            assert conductor.select_hosts(specs=specs) == [host]
