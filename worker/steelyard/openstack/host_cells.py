"""A compute node's NUMA cells, as the column `compute_nodes.numa_topology` holds them."""

from collections.abc import Iterator

from msgspec import Struct

from steelyard.messages.base import Amount, Positive
from steelyard.openstack.request_spec import NetworkMetadata


class MemoryPages(Struct, frozen=True, gc=False):
    """The page counts of one size."""

    size_kb: Positive
    total: Amount
    used: Amount = 0
    reserved: Amount = 0


class HostCell(Struct, frozen=True):
    """A NUMACell of `compute_nodes.numa_topology`. Memory is in MiB."""

    id: int
    memory: Amount
    # The shared and the dedicated CPUs. They are equal on a host without cpu_dedicated_set.
    cpuset: tuple[int, ...] = ()
    pcpuset: tuple[int, ...] = ()
    pinned_cpus: tuple[int, ...] = ()
    siblings: tuple[tuple[int, ...], ...] = ()
    cpu_usage: int = 0
    memory_usage: Amount = 0
    mempages: tuple[MemoryPages, ...] = ()
    socket: int | None = None
    network_metadata: NetworkMetadata | None = None

    @property
    def free_cpus(self) -> set[int]:
        return set(self.pcpuset).difference(self.pinned_cpus)

    @property
    def threads_per_core(self) -> int:
        return max(map(len, self.siblings), default=1)

    def list_free_cores(self) -> list[list[int]]:
        """Return the free dedicated threads of each core that has any."""
        free_cpus = self.free_cpus
        cores = self.siblings or [(cpu,) for cpu in self.pcpuset]
        return [threads for core in cores if (threads := sorted(free_cpus.intersection(core)))]

    def iter_pinning_options(self, thread_policy: str | None) -> Iterator[list[int]]:
        """Yield lists of CPUs. nova-compute pins a guest to a prefix of the first that is long enough."""
        cores, threads_per_core = self.list_free_cores(), self.threads_per_core
        if thread_policy == "isolate":
            # On a host with SMT, only the legacy configuration allows this policy.
            if threads_per_core == 1 or set(self.cpuset) == set(self.pcpuset):
                yield [core[0] for core in cores if len(core) == threads_per_core]
            return
        for thread_count in range(threads_per_core, 1 if thread_policy == "require" else 0, -1):
            yield [cpu for core in cores if len(core) >= thread_count for cpu in core[:thread_count]]
        if thread_policy != "require":
            yield [cpu for core in cores for cpu in core]


class HostTopology(Struct):
    cells: tuple[HostCell, ...]
