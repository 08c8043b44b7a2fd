"""Reads cases of test_numa_fitting.py as JSON lines, and prints whether each guest fits.

Unlike the other modules here, it runs in Steelyard's environment.
"""

import json
import sys

from steelyard.nova.databases import parse_numa_cells, parse_pci_pools
from steelyard.nova.hardware import build_hardware_request, fit_hardware
from steelyard.nova.host_state import Claim, ComputeNode, HostState
from steelyard.nova.settings import Settings
from steelyard.openstack.nova_conf import NovaConf
from steelyard.openstack.numa_topology import build_guest_topology
from steelyard.openstack.request_spec import RequestSpec, parse_arguments


def evaluate_case(case, settings):
    sizes = ("vcpus_total", "total_usable_ram_mb", "free_ram_mb", "total_usable_disk_gb", "free_disk_mb")
    node = ComputeNode(
        **dict.fromkeys(("uuid", "cell_uuid", "host", "hypervisor_hostname"), ""),
        **dict.fromkeys(sizes, 1),
        **case["ratios"],
        numa_cells=parse_numa_cells(case["topology"]),
        pci_pools=parse_pci_pools(case["pools"]),
    )
    host, results = HostState(node), []
    for index, spec in enumerate(parse_arguments(case["specs"], list[RequestSpec])):
        if not spec.image_properties:
            assert describe_cells(build_guest_topology(spec)) == describe_cells(spec.numa_topology), (
                spec.flavor
            )
        request = build_hardware_request(spec, settings)
        hardware = request and fit_hardware(host, request, {})
        host.claims[str(index)] = Claim({}, spec.flavor, hardware)
        results.append(not request or bool(hardware))
    return results


def describe_cells(topology):
    return topology and [(cell.resources, cell.pagesize, cell.cpu_thread_policy) for cell in topology.cells]


if __name__ == "__main__":
    conf = NovaConf()
    conf.add_source("[filter_scheduler]\nenabled_filters = NUMATopologyFilter,PciPassthroughFilter", "")
    print(json.dumps([evaluate_case(json.loads(line), Settings.from_conf(conf)) for line in sys.stdin]))
