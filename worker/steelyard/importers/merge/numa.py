"""Converts Nova's NUMA topologies to a host's `numa_nodes` and its instances' `numa`."""

import math
from collections import Counter
from typing import Any

from msgspec.structs import replace

from steelyard.importers.exports import AssignedGuestCell, Exports, Host
from steelyard.importers.merge.host_index import HostIndex
from steelyard.openstack.host_cells import HostCell

TOPOLOGY_REMEDY = "Add the numa_topology columns of Nova's compute_nodes and instance_extra tables."


def assign_host_cells(exports: Exports, host_index: HostIndex) -> None:
    for name, host in host_index.resolve_names(exports.host_topologies, "the NUMA topologies").items():
        host.numa_cells = exports.host_topologies[name]


def add_instance_topology(instance: dict[str, Any], host: Host, cells: tuple[AssignedGuestCell, ...]) -> None:
    """Set the `numa` of `instance`, and correct its CPU classes: its image may have requested pinning."""
    if not cells or {cell.id for cell in cells} - {cell.id for cell in host.numa_cells}:
        return
    instance["numa"], totals = [], Counter[str]()
    for cell in cells:
        guest_cpus = set(cell.cpu_pinning_raw.values()) if cell.cpu_pinning_raw else set()
        # A host that pins CPUs without cpu_dedicated_set reports them as VCPU.
        has_pins = bool(guest_cpus) and "PCPU" in host.inventory
        emulator_cpus = sorted(cell.cpuset_reserved or ()) if has_pins else []
        pinned_cpus = sorted({*guest_cpus, *emulator_cpus}) if has_pins else []
        shared_count = len(cell.cpuset | cell.pcpuset) - len(guest_cpus) * has_pins
        amounts = {"VCPU": shared_count, "PCPU": len(pinned_cpus), "MEMORY_MB": cell.memory}
        resources = {name: amount for name, amount in amounts.items() if amount > 0}
        totals.update(resources)
        instance["numa"].append(
            {
                "node": cell.id,
                "resources": resources,
                "page_size_kb": cell.pagesize if cell.pagesize and cell.pagesize > 0 else None,
                "pinned_cpus": pinned_cpus,
                "emulator_cpu": next(iter(emulator_cpus), None),
            }
        )
    other_resources = {
        name: amount for name, amount in (instance["resources"] or {}).items() if name not in ("VCPU", "PCPU")
    }
    instance["resources"] = {**totals, **other_resources}


def add_numa_nodes(exports: Exports, hosts: list[Host]) -> None:
    """Build `numa_nodes`, without the CPUs and memory that Nova reports as used by no listed instance."""
    for host in hosts:
        if not host.numa_cells:
            continue
        uses = [use for instance in host.instances for use in instance.get("numa", ())]
        withheld: Counter[str] = Counter()
        host.numa_nodes = [
            _build_node(
                cell, [use for use in uses if use["node"] == cell.id], "PCPU" in host.inventory, withheld
            )
            for cell in host.numa_cells
        ]
        # The nodes now exclude this usage, so as `used` it would count twice.
        for resource in withheld.keys() & host.inventory.keys():
            inventory = host.inventory[resource]
            amount = min(withheld[resource], inventory.used)
            host.inventory[resource] = replace(
                inventory, used=inventory.used - amount, reserved=inventory.reserved + amount
            )
        has_unknown_pins = any("PCPU" in item["resources"] and "numa" not in item for item in host.instances)
        if has_unknown_pins or ("PCPU" in host.inventory and host.inventory["PCPU"].used):
            exports.notes.add_assumption(
                "The pinned CPUs of some servers are unknown, so no more PCPU is placed on",
                host.name,
                remedy=TOPOLOGY_REMEDY,
                resources=["PCPU"],
            )


def _build_node(
    cell: HostCell, uses: list[dict[str, Any]], has_dedicated_cpus: bool, withheld: Counter[str]
) -> dict[str, Any]:
    """Return the node for `cell`, on which instances hold `uses`. Adds what it excludes to `withheld`."""
    dedicated_cpus = set(cell.pcpuset if has_dedicated_cpus else ())
    unlisted_cpus = dedicated_cpus.intersection(cell.pinned_cpus).difference(
        *(use["pinned_cpus"] for use in uses)
    )
    withheld["PCPU"] += len(unlisted_cpus)
    total_mb = {
        pages.size_kb: (pages.total - pages.reserved) * pages.size_kb // 1024 for pages in cell.mempages
    } or {4: cell.memory}
    used_mb = Counter(
        {pages.size_kb: math.ceil(pages.used * pages.size_kb / 1024) for pages in cell.mempages}
    )
    small_size_kb = min(total_mb)
    # Memory without an explicit page size counts only in memory_usage.
    used_mb[small_size_kb] += max(cell.memory_usage - used_mb.total(), 0)
    for use in uses:
        used_mb[use["page_size_kb"] or small_size_kb] -= use["resources"].get("MEMORY_MB", 0)
    unlisted_mb = {size_kb: min(max(used_mb[size_kb], 0), amount) for size_kb, amount in total_mb.items()}
    withheld["MEMORY_MB"] += sum(unlisted_mb.values())
    return {
        "id": cell.id,
        "shared_cpus": sorted(set(cell.cpuset) - dedicated_cpus),
        "dedicated_cpus": sorted(dedicated_cpus - unlisted_cpus),
        "siblings": sorted(
            threads for core in cell.siblings if (threads := sorted(set(core) - unlisted_cpus))
        ),
        "memory_mb": {
            str(size_kb): max(amount - unlisted_mb[size_kb], 0)
            for size_kb, amount in total_mb.items()
            if amount or size_kb == small_size_kb
        },
    }
