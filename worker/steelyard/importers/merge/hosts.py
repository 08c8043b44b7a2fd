"""Merges the records of each host. The precedence is Placement, hypervisors, nodes, other sources."""

import math
from collections import Counter
from collections.abc import Collection

from steelyard.importers.exports import Exports, Host
from steelyard.importers.merge.host_index import HostIndex
from steelyard.importers.merge.placement import build_placement_hosts
from steelyard.messages import limits
from steelyard.messages.errors import InvalidRequest
from steelyard.messages.reports import Inventory
from steelyard.openstack.oslo_config import NovaConf

# class: (the prefix of its ratio options, default ratio, the option for the reserved amount, its default)
_NOVA_SETTINGS = {
    "VCPU": ("cpu", 4.0, "reserved_host_cpus", 0),
    "MEMORY_MB": ("ram", 1.0, "reserved_host_memory_mb", 512),
    "DISK_GB": ("disk", 1.0, "reserved_host_disk_mb", 0),
}
_NO_INVENTORY_MESSAGE = (
    "no file gives the size of any host. Add Placement's providers and their inventories, each in a file "
    "named for its provider, or `openstack hypervisor list --long --os-compute-api-version 2.87`"
)


def merge_hosts(exports: Exports) -> HostIndex:
    merged = HostIndex(exports.notes)
    _merge_into_index(merged, build_placement_hosts(exports))
    _build_hypervisor_inventories(exports, merged)
    _merge_into_index(merged, exports.hypervisors.values())
    for host in merged.hosts:
        host.is_nova_host = True
    _exclude_duplicate_nodes(exports, merged)
    _merge_into_index(merged, exports.nodes.values())
    _merge_into_index(merged, exports.other_hosts.values())

    host_index = HostIndex(exports.notes)
    for host in merged.hosts:
        if host.inventory:
            host_index.add_host(host)
            if "MEMORY_MB" not in host.inventory or not host.inventory.keys() & {"VCPU", "PCPU"}:
                exports.notes.add_assumption("No file gives the vCPUs or the memory of", host.name)
        else:
            exports.notes.add_note("Skipped hosts whose size no file gives", host.name)
    if not host_index.hosts and (
        merged.hosts or exports.providers or exports.inventories or exports.services or exports.servers
    ):
        if exports.nodes or exports.other_hosts:
            raise InvalidRequest(
                "; ".join(exports.missing_size_errors) or "no file gives the size of any host"
            )
        raise InvalidRequest(_NO_INVENTORY_MESSAGE)
    if len(host_index.hosts) > limits.HOSTS:
        raise InvalidRequest(f"a fleet may have at most {limits.HOSTS:,} hosts")
    if not exports.services and any(host.is_nova_host and not host.service_host for host in host_index.hosts):
        exports.notes.add_assumption(
            "There is no compute service list, so hosts are assumed to be enabled.",
            remedy="Add `compute service list`.",
        )
    _rename_to_service_hosts(host_index)
    _apply_services(exports, host_index)
    return host_index


def _merge_into_index(host_index: HostIndex, hosts: Collection[Host]) -> None:
    matches = host_index.match_names([host.name for host in hosts])
    if ambiguous_names := [
        host.name for host in hosts if host.name not in matches and host_index.is_ambiguous(host.name)
    ]:
        raise InvalidRequest(f"{ambiguous_names[0]} could be any of several hosts; write its full name")
    for host in hosts:
        if host.name in matches:
            _merge_host(matches[host.name], host)
        else:
            host_index.add_host(host)


def _merge_host(host: Host, source: Host) -> None:
    """Fill the gaps of `host` from `source`. It is down or disabled if either record says so."""
    has_gpus = host.devices or any("GPU" in name or "_PCI_" in name for name in host.inventory)
    for resource, inventory in source.inventory.items():
        if not (has_gpus and resource == "PGPU"):
            host.inventory.setdefault(resource, inventory)
    host.devices = host.devices if has_gpus else source.devices
    host.zone, host.cell, host.rack = (
        host.zone or source.zone,
        host.cell or source.cell,
        host.rack or source.rack,
    )
    host.up, host.enabled = host.up and source.up, host.enabled and source.enabled
    host.reason = host.reason or source.reason
    host.hypervisor_version = host.hypervisor_version or source.hypervisor_version
    host.service_host = host.service_host or source.service_host
    host.available_disk_gb = host.available_disk_gb or source.available_disk_gb
    host.traits += source.traits
    host.labels = source.labels | host.labels


def _build_hypervisor_inventories(exports: Exports, placement_index: HostIndex) -> None:
    """The hypervisor list has no ratios or reserved amounts, and its usage includes the reserved amount."""
    conf = exports.nova_conf or NovaConf()
    matches = placement_index.match_names([host.name for host in exports.hypervisors.values()])
    for host in exports.hypervisors.values():
        if host.name in matches and matches[host.name].inventory:
            host.inventory = {}
        for resource, reported in host.inventory.items():
            option_prefix, default_ratio, reserved_key, default_reserved = _NOVA_SETTINGS[resource]
            ratio = (
                exports.options.allocation_ratios.get(resource)
                or conf.get_float("DEFAULT", f"{option_prefix}_allocation_ratio")
                or conf.get_float("DEFAULT", f"initial_{option_prefix}_allocation_ratio")
                or default_ratio
            )
            reserved = conf.get_int("DEFAULT", reserved_key, default_reserved) or 0
            if resource == "DISK_GB":
                reserved = math.ceil(reserved / 1024)
            host.inventory[resource] = Inventory(
                reported.total, reserved, ratio, max(reported.used - reserved, 0)
            )
            if resource not in exports.options.allocation_ratios:
                source = "nova.conf" if exports.nova_conf else "Nova's defaults"
                exports.notes.add_assumption(
                    f"Assumed from {source}: {resource} ratio {ratio} and {reserved} reserved on",
                    host.name,
                    remedy="Placement's inventories have the real values.",
                    resources=[resource],
                )


def _rename_to_service_hosts(host_index: HostIndex) -> None:
    """Rename each host that is its service's only one, where the hypervisor's details name the service."""
    host_counts = Counter(host.service_host for host in host_index.hosts)
    for host in host_index.hosts:
        if (
            host.service_host
            and host_counts[host.service_host] == 1
            and not host_index.has_name(host.service_host)
        ):
            host.labels["hypervisor_hostname"] = host.name
            host_index.rename_host(host, host.service_host)


def _exclude_duplicate_nodes(exports: Exports, openstack_index: HostIndex) -> None:
    matches = openstack_index.match_names([node.name for node in exports.nodes.values()])
    if matches:
        exports.notes.add_note("Skipped Kubernetes nodes that are also OpenStack hosts", *matches)
    exports.nodes = {key: node for key, node in exports.nodes.items() if node.name not in matches}


def _apply_services(exports: Exports, host_index: HostIndex) -> None:
    """Merge each service into its host, which takes the service's name: the one that operators use."""
    services = {service.name: service for service in exports.services.values()}
    matches = host_index.resolve_names(services, "the service list")
    for name, host in matches.items():
        if host.name != name:
            host.labels["hypervisor_hostname"] = host.name
            host_index.rename_host(host, name)
        host.zone = services[name].zone or host.zone
        _merge_host(host, services[name])
    if services:
        for host in host_index.hosts:
            if host.is_nova_host and host.name not in matches:
                exports.notes.add_assumption(
                    "Assumed to be enabled, although no compute service matches", host.name
                )
