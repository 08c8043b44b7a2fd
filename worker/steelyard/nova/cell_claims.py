"""The usage that nova-compute will record for a guest on a host's NUMA cells."""

from typing import NamedTuple

from msgspec.structs import replace

from steelyard.openstack.host_cells import HostCell
from steelyard.openstack.request_spec import GuestCell


class CellClaim(NamedTuple):
    """One guest cell on the host cell `cell_id`."""

    cell_id: int
    guest_cell: GuestCell
    page_size_kb: int | None
    has_emulator_cpu: bool


def apply_cell_claim(cell: HostCell, claim: CellClaim) -> HostCell:
    """Return `cell` with the usage of `claim` added."""
    guest_cell = claim.guest_cell
    return replace(
        cell,
        cpu_usage=cell.cpu_usage + len(guest_cell.cpuset),
        memory_usage=cell.memory_usage + guest_cell.memory,
        pinned_cpus=(*cell.pinned_cpus, *compute_pinned_cpus(cell, claim)),
        mempages=tuple(
            replace(pages, used=pages.used + guest_cell.memory * 1024 // pages.size_kb)
            if pages.size_kb == claim.page_size_kb
            else pages
            for pages in cell.mempages
        ),
    )


def compute_pinned_cpus(cell: HostCell, claim: CellClaim) -> set[int]:
    """Return the CPUs that `claim` would block on `cell`. It is not stored: reports come in any order."""
    cpu_count, thread_policy = len(claim.guest_cell.pcpuset), claim.guest_cell.cpu_thread_policy
    if not cpu_count:
        return set()
    options = (cpus for cpus in cell.iter_pinning_options(thread_policy) if len(cpus) >= cpu_count)
    pinned_cpus = set(next(options, sorted(cell.free_cpus))[:cpu_count])
    is_isolated = thread_policy == "isolate"
    if claim.has_emulator_cpu:
        cores = [core for core in cell.list_free_cores() if not is_isolated or pinned_cpus.isdisjoint(core)]
        pinned_cpus.update([cpu for core in cores for cpu in core if cpu not in pinned_cpus][:1])
    if is_isolated:
        return pinned_cpus.union(*(core for core in cell.siblings if not pinned_cpus.isdisjoint(core)))
    return pinned_cpus
