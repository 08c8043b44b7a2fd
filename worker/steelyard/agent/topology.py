"""Reads the host's NUMA nodes, sibling threads and huge pages from sysfs."""

import mmap
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from steelyard.agent.settings import Settings
from steelyard.messages.errors import InvalidRequest
from steelyard.messages.numa import NumaNode
from steelyard.util.cpu_lists import format_cpu_list, parse_cpu_list

SYSTEM_DIRECTORY = Path("/sys/devices/system")


class CpuSets(NamedTuple):
    """The online CPUs that serve VCPU (`shared`) and PCPU (`dedicated`)."""

    shared: frozenset[int]
    dedicated: frozenset[int]


def read_online_cpus() -> frozenset[int]:
    return parse_cpu_list((SYSTEM_DIRECTORY / "cpu/online").read_text())


def read_cpu_sets(settings: Settings) -> CpuSets:
    """Return the online CPUs of the sets in `settings`. As in Nova, all are shared only if neither is set."""
    online_cpus = read_online_cpus()
    shared, dedicated = settings.shared_cpus, settings.dedicated_cpus
    return CpuSets(shared & online_cpus if shared or dedicated else online_cpus, dedicated & online_cpus)


def check_cpus_exist(settings: Settings) -> None:
    """Raise InvalidRequest if a CPU set in `settings` names a CPU that is not online."""
    online_cpus = read_online_cpus()
    if missing_cpus := (settings.shared_cpus | settings.dedicated_cpus) - online_cpus:
        raise InvalidRequest(
            f"cpu_shared_set and cpu_dedicated_set name CPUs {format_cpu_list(missing_cpus)}, "
            f"but the online CPUs are {format_cpu_list(online_cpus)}"
        )


def read_numa_nodes(cpu_sets: CpuSets, virtual_function_counts: Mapping[int, int]) -> tuple[NumaNode, ...]:
    """Return the nodes with their part of `cpu_sets`, and of `virtual_function_counts` by node id."""
    nodes = []
    for directory in SYSTEM_DIRECTORY.glob("node/node[0-9]*"):
        node_id = int(directory.name.removeprefix("node"))
        cpus = parse_cpu_list((directory / "cpulist").read_text()) & (cpu_sets.shared | cpu_sets.dedicated)
        memory_mb = _read_memory_by_page_size(directory)
        function_count = virtual_function_counts.get(node_id)
        if cpus or memory_mb or function_count:
            node = NumaNode(
                id=node_id,
                shared_cpus=tuple(sorted(cpus & cpu_sets.shared)),
                dedicated_cpus=tuple(sorted(cpus & cpu_sets.dedicated)),
                siblings=tuple(sorted({tuple(sorted(_read_siblings(cpu) & cpus)) for cpu in cpus})),
                memory_mb=memory_mb,
                resources={"SRIOV_NET_VF": function_count} if function_count else {},
            )
            nodes.append(node)
    return tuple(sorted(nodes, key=lambda node: node.id))


def _read_siblings(cpu: int) -> frozenset[int]:
    return parse_cpu_list((SYSTEM_DIRECTORY / f"cpu/cpu{cpu}/topology/thread_siblings_list").read_text())


def _read_memory_by_page_size(node_directory: Path) -> dict[str, int]:
    """Return MiB by page size in KiB. The node's MemTotal includes its huge pages."""
    [total_kb] = re.findall(r"MemTotal:\s+(\d+)", (node_directory / "meminfo").read_text())
    sizes_kb = {}
    for path in node_directory.glob("hugepages/hugepages-*kB/nr_hugepages"):
        page_size_kb = int(path.parent.name.removeprefix("hugepages-").removesuffix("kB"))
        if page_count := int(path.read_text()):
            sizes_kb[page_size_kb] = page_size_kb * page_count
    if int(total_kb):
        sizes_kb[mmap.PAGESIZE // 1024] = int(total_kb) - sum(sizes_kb.values())
    return {str(page_size_kb): size_kb // 1024 for page_size_kb, size_kb in sorted(sizes_kb.items())}
