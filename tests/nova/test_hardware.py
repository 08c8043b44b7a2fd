"""NUMA topologies and PCI pools on an in-memory fleet."""

import time

import msgspec
import pytest
from msgspec.structs import replace

from steelyard.nova.manager import build_selection_object
from steelyard.openstack.host_cells import HostCell, MemoryPages
from steelyard.openstack.numa_topology import build_guest_topology
from steelyard.openstack.request_spec import NetworkMetadata, unwrap_versioned_objects

CONFIG = "[filter_scheduler]\nenabled_filters = ComputeFilter,NUMATopologyFilter,PciPassthroughFilter\n"
DEDICATED = {"hw:cpu_policy": "dedicated"}
VF_TAGS = {"physical_network": "fast", "dev_type": "type-VF"}


def build_cell(cell_id, **fields):
    """Return a cell with 1 shared and 2 dedicated cores of 2 threads, 16 GiB of small and 4 of huge pages."""
    cpus = tuple(range(10 * cell_id, 10 * cell_id + 6))
    cell = HostCell(
        cell_id,
        20480,
        cpuset=cpus[:2],
        pcpuset=cpus[2:],
        siblings=(cpus[:2], cpus[2:4], cpus[4:]),
        mempages=(MemoryPages(4, 16384 * 256), MemoryPages(1048576, 4)),
        socket=cell_id,
    )
    return replace(cell, **fields)


def build_port_requests(count=1, policy=None):
    return {"requests": [{"count": 1, "spec": [{"physical_network": "FAST"}], "numa_policy": policy}] * count}


@pytest.fixture
def fleet(fleet_factory):
    return fleet_factory(CONFIG)


@pytest.fixture
def build_fields(nova):
    """A function that returns the fields of a request, with the topology that Nova's API would add."""

    def build_request_fields(specs, flavor=None, **fields):
        topology = build_guest_topology(nova.build_spec(specs, flavor=flavor))
        return {"specs": specs, "flavor": flavor, "numa_topology": msgspec.to_builtins(topology), **fields}

    return build_request_fields


async def count_placements(fleet, fields):
    """Place instances one request at a time until one fails, and commit their claims."""
    for count in range(20):
        if not await fleet.place_instances(**fields):
            return count
        for host in fleet.host_manager.hosts.values():
            for instance, claim in list(host.claims.items()):
                if claim.claimed_at is None:
                    fleet.host_manager.end_claim(host, instance, time.monotonic())
    raise AssertionError("the host never filled up")


@pytest.mark.parametrize(
    ("specs", "flavor", "expected_count"),
    [
        (DEDICATED, {}, 4),
        (DEDICATED, {"vcpus": 3}, 2),
        (DEDICATED, {"vcpus": 6}, 0),
        (DEDICATED | {"hw:numa_nodes": "2"}, {"vcpus": 6}, 1),
        (DEDICATED | {"hw:emulator_threads_policy": "isolate"}, {}, 2),
        (DEDICATED | {"hw:mem_page_size": "large"}, {}, 2),
        (DEDICATED | {"hw:mem_page_size": "1GB"}, {"memory_mb": 1536}, 0),
        (DEDICATED | {"hw:mem_page_size": "2MB"}, {}, 0),
        ({"hw:cpu_policy": "mixed", "hw:cpu_dedicated_mask": "0"}, {"memory_mb": 1024}, 4),
        ({"hw:numa_nodes": "1"}, {}, 2),
        ({"hw:numa_nodes": "3"}, {"vcpus": 3, "memory_mb": 3072}, 0),
    ],
)
async def test_unreported_claims_fill_numa_cells(fleet, build_fields, specs, flavor, expected_count):
    fleet.add_host("a", pcpus=64, numa_cells=(build_cell(0), build_cell(1)))
    fleet.add_host("without cells", pcpus=64)
    assert await count_placements(fleet, build_fields(specs, flavor)) == expected_count


async def test_single_threads_split_whole_cores_as_in_nova(fleet, build_fields):
    host = fleet.add_host("a", pcpus=4, numa_cells=(build_cell(0),))
    await fleet.place_instances(2, **build_fields(DEDICATED, {"vcpus": 1}))
    assert sorted(host.numa_cells[0].pinned_cpus) == [2, 4]


@pytest.mark.parametrize(("option", "expected_hosts"), [("false", ["legacy"]), ("true", None)])
async def test_host_without_pcpu_inventory_needs_fallback(
    fleet_factory, build_fields, option, expected_hosts
):
    fleet = fleet_factory(f"{CONFIG}[workarounds]\ndisable_fallback_pcpu_query = {option}")
    host = fleet.add_host("legacy", numa_cells=(build_cell(0, cpuset=(2, 3, 4, 5)),))
    fleet.add_host("too few PCPU", pcpus=1, numa_cells=(build_cell(0),))
    assert await fleet.place_instances(**build_fields(DEDICATED)) == expected_hosts
    assert all("VCPU" in claim.allocations[host.node.uuid].resources for claim in host.claims.values())


@pytest.mark.parametrize(
    ("policy", "device_cell", "second_socket", "expected_count"),
    [
        ("required", 0, 1, 2),
        ("required", None, 1, 0),
        (None, None, 1, 2),
        (None, 1, 1, 0),
        ("socket", 1, 0, 2),
        ("socket", 1, 1, 0),
        ("preferred", 1, 1, 2),
    ],
)
async def test_pci_numa_policy(fleet, build_fields, policy, device_cell, second_socket, expected_count):
    cells = (build_cell(0), build_cell(1, pcpuset=(), socket=second_socket))
    fleet.add_host(
        "a", pcpus=64, numa_cells=cells, pci_pools=[VF_TAGS | {"numa_node": device_cell, "count": 8}]
    )
    fields = build_fields(DEDICATED, pci_requests=build_port_requests(policy=policy))
    assert await count_placements(fleet, fields) == expected_count


async def test_ports_take_only_plain_virtual_functions(fleet):
    tags = [
        {},
        {"numa_node": 1},
        {"dev_type": "type-PF"},
        {"remote_managed": "true"},
        {"physical_network": "x"},
    ]
    fleet.add_host("a", pci_pools=[VF_TAGS | pool_tags | {"count": 3} for pool_tags in tags])
    assert await count_placements(fleet, {"pci_requests": build_port_requests(2)}) == 3


async def test_guest_stays_on_cell_of_its_physnet_and_limits_include_it(fleet, nova, build_fields):
    cells = (build_cell(0), build_cell(1, network_metadata=NetworkMetadata(frozenset(["fast"]))))
    host = fleet.add_host("a", pcpus=64, numa_cells=cells, cpu_allocation_ratio=4.0)
    fields = build_fields(DEDICATED, network_metadata={"physnets": ["fast", "unbound"], "tunneled": True})
    assert await count_placements(fleet, fields) == 2
    hardware = fleet.create_selector(nova.build_spec(**fields)).request.enforced_hardware
    assert unwrap_versioned_objects(build_selection_object(host, None, "nova", hardware))["limits"][
        "numa_topology"
    ] == {
        "cpu_allocation_ratio": 4.0,
        "ram_allocation_ratio": 1.0,
        "network_metadata": {"physnets": ["fast", "unbound"], "tunneled": True},
    }


async def test_each_claim_counts_until_node_reports_it(fleet, build_fields):
    host = fleet.add_host("a", pcpus=64, numa_cells=(build_cell(0),))
    fields = build_fields(DEDICATED)

    def report_usage(*pinned_cpus):
        cell = build_cell(0, pinned_cpus=pinned_cpus, memory_usage=2048 * len(pinned_cpus))
        fleet.host_manager.update_nodes([replace(host.node, numa_cells=(cell,), vcpus_used=len(pinned_cpus))])

    assert await count_placements(fleet, fields) == 2
    report_usage(4, 5)
    assert (len(host.claims), await count_placements(fleet, fields)) == (1, 0)
    report_usage(2, 3, 4, 5)
    assert not host.claims
    report_usage(2, 3)
    assert await count_placements(fleet, fields) == 1
    fleet.host_manager.expire_claims(time.monotonic() + 120)
    assert host.claims
    fleet.host_manager.expire_claims(time.monotonic() + 301)
    assert not host.claims


async def test_disabled_filters_check_nothing(fleet_factory, build_fields):
    fleet = fleet_factory()
    fleet.add_host("a", pcpus=2)
    assert await fleet.place_instances(**build_fields(DEDICATED, pci_requests=build_port_requests())) == ["a"]
