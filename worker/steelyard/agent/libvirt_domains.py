"""Reads a host's instances from libvirt."""

from collections.abc import Iterator
from contextlib import closing
from math import ceil
from typing import NamedTuple
from xml.etree import ElementTree

import libvirt
import msgspec

from steelyard.agent import pci
from steelyard.agent.domain_numa import build_numa_uses, parse_domain_cpus
from steelyard.messages.codec import convert_value
from steelyard.messages.numa import NumaNode
from steelyard.messages.reports import ListedInstance

# The schema's version follows.
_NOVA_NAMESPACE = "{http://openstack.org/xmlns/libvirt/nova/"

# Errors are raised as well; without a handler the C library also prints each one.
libvirt.registerErrorHandler(lambda _context, _error: None, None)


class HypervisorState(NamedTuple):
    version: int
    instances: tuple[ListedInstance, ...]


def read_hypervisor(
    uri: str, nodes: tuple[NumaNode, ...] = (), dedicated_cpus: frozenset[int] | None = frozenset()
) -> HypervisorState:
    """Read every domain at `uri`. Raises if any is unreadable, since omitting it would free its claim.

    `nodes` is the host's topology. `dedicated_cpus` serve PCPU; None means that they are unknown.
    """
    with closing(libvirt.openReadOnly(uri)) as connection:
        instances = [
            _parse_instance(domain.XMLDesc(), nodes, dedicated_cpus) for domain in connection.listAllDomains()
        ]
        return HypervisorState(
            connection.getVersion(), tuple(sorted(instances, key=lambda instance: instance.id))
        )


def _parse_instance(
    xml: str, nodes: tuple[NumaNode, ...], dedicated_cpus: frozenset[int] | None
) -> ListedInstance:
    domain = ElementTree.fromstring(xml)
    cpus = parse_domain_cpus(domain, dedicated_cpus)
    resources = {
        "VCPU": len(cpus.shared_vcpus),
        # Always in KiB. Not currentMemory, since a guest can deflate its balloon.
        "MEMORY_MB": ceil(int(domain.findtext("memory", "")) / 1024),
    }
    if dedicated_cpus is None or dedicated_cpus:
        resources["PCPU"] = len(cpus.pinned)
    if virtual_function_nodes := list(_iter_virtual_function_nodes(domain)):
        resources["SRIOV_NET_VF"] = len(virtual_function_nodes)
    project = None
    for nova_metadata in domain.iterfind("metadata/{*}instance"):
        if nova_metadata.tag.startswith(_NOVA_NAMESPACE):
            resources |= _parse_nova_disk(nova_metadata)
            project = _parse_nova_project(nova_metadata)
    # Partial, so that the classes which libvirt does not show stay claimed.
    fields = {"id": domain.findtext("uuid"), "resources": resources, "project": project, "partial": True}
    fields["numa"] = msgspec.to_builtins(build_numa_uses(domain, cpus, nodes, virtual_function_nodes))
    return convert_value(fields, ListedInstance)


def _iter_virtual_function_nodes(domain: ElementTree.Element) -> Iterator[int | None]:
    """Yield the NUMA node of each of the domain's virtual functions, or None where it is unknown."""
    for interface in domain.iterfind("devices/interface[@type='hostdev']"):
        if (address := interface.find("source/address[@type='pci']")) is None:
            yield None
        else:
            parts = (int(address.attrib[name], 0) for name in ("domain", "bus", "slot", "function"))
            yield pci.read_numa_node("{:04x}:{:02x}:{:02x}.{:x}".format(*parts))
    for source in domain.iterfind("devices/interface[@type='direct']/source[@mode='passthrough']"):
        yield pci.read_interface_numa_node(source.get("dev", ""))


def _parse_nova_disk(nova_metadata: ElementTree.Element) -> dict[str, int]:
    """Return the DISK_GB that Nova claims for the flavor. A root volume uses no local disk."""
    if nova_metadata.find("{*}flavor/{*}disk") is None:
        return {}
    root_gb, ephemeral_gb, swap_mb = (
        int(nova_metadata.findtext(f"{{*}}flavor/{{*}}{tag}", "0")) for tag in ("disk", "ephemeral", "swap")
    )
    is_image_backed = nova_metadata.find("{*}root[@type='image']") is not None
    return {"DISK_GB": (root_gb if is_image_backed else 0) + ephemeral_gb + ceil(swap_mb / 1024)}


def _parse_nova_project(nova_metadata: ElementTree.Element) -> str | None:
    project = nova_metadata.find("{*}owner/{*}project")
    return None if project is None else project.get("uuid")
