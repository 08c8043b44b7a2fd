"""Reads which CPUs, NUMA nodes and pages a libvirt domain uses."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

from steelyard.messages.numa import NumaNode, NumaUse
from steelyard.util.cpu_lists import parse_cpu_list

MEMINFO_PATH = Path("/proc/meminfo")


class DomainCpus(NamedTuple):
    """`cpusets` has the host CPUs that each online vCPU may run on, empty if unrestricted.

    `pinned` is the host CPUs that the domain holds as PCPU, `emulator_cpu` among them.
    """

    cpusets: dict[int, frozenset[int]]
    shared_vcpus: frozenset[int]
    pinned: frozenset[int]
    emulator_cpu: int | None


class _GuestCell(NamedTuple):
    vcpus: frozenset[int]
    memory_kb: int
    memory_nodes: frozenset[int]
    page_size_kb: int | None


def parse_domain_cpus(domain: Element, dedicated_cpus: frozenset[int] | None) -> DomainCpus:
    """A vCPU is pinned if it runs only on `dedicated_cpus`; if those are unknown (None), on a single CPU."""

    def is_pinned(cpuset: frozenset[int]) -> bool:
        return len(cpuset) == 1 if dedicated_cpus is None else bool(cpuset) and cpuset <= dedicated_cpus

    [vcpu_element] = domain.findall("vcpu")
    vcpu_count = int(vcpu_element.get("current") or vcpu_element.text or "")
    enabled_vcpus = [int(vcpu.attrib["id"]) for vcpu in domain.iterfind("vcpus/vcpu[@enabled='yes']")]
    pins = {int(pin.attrib["vcpu"]): _get_ids(pin, "cpuset") for pin in domain.iterfind("cputune/vcpupin")}
    default_cpuset = _get_ids(vcpu_element, "cpuset")
    cpusets = {vcpu: pins.get(vcpu, default_cpuset) for vcpu in enabled_vcpus or range(vcpu_count)}
    pinned = frozenset(cpu for cpuset in cpusets.values() if is_pinned(cpuset) for cpu in cpuset)
    emulator_cpuset = _get_ids(domain.find("cputune/emulatorpin"), "cpuset")
    emulator_cpus = emulator_cpuset - pinned if pinned and is_pinned(emulator_cpuset) else frozenset()
    shared_vcpus = frozenset(vcpu for vcpu, cpuset in cpusets.items() if not is_pinned(cpuset))
    return DomainCpus(cpusets, shared_vcpus, pinned | emulator_cpus, min(emulator_cpus, default=None))


def build_numa_uses(
    domain: Element, cpus: DomainCpus, nodes: Sequence[NumaNode], virtual_function_nodes: Sequence[int | None]
) -> tuple[NumaUse, ...] | None:
    """Return what `domain` holds on each of the host's `nodes`, or None if it is not bound to any.

    A guest cell that may use several nodes is divided evenly over them.
    """
    node_by_cpu = {cpu: node.id for node in nodes for cpu in node.shared_cpus + node.dedicated_cpus}
    resources: defaultdict[int, Counter[str]] = defaultdict(Counter)
    page_sizes_kb: dict[int, int] = {}
    for cell in _iter_cells(domain, frozenset(cpus.cpusets)):
        host_cpus = {cpu for vcpu in cell.vcpus for cpu in cpus.cpusets[vcpu] or node_by_cpu}
        cpu_nodes = frozenset(node_by_cpu[cpu] for cpu in host_cpus if cpu in node_by_cpu)
        if not (cell.memory_nodes or cell.page_size_kb or cpus.pinned):
            continue
        memory_nodes = cell.memory_nodes or cpu_nodes or frozenset(node.id for node in nodes)
        unit_kb = max(cell.page_size_kb or 0, 1024)
        for node_id, unit_count in _divide_evenly(-(-cell.memory_kb // unit_kb), memory_nodes):
            resources[node_id]["MEMORY_MB"] += unit_count * unit_kb // 1024
            if cell.page_size_kb:
                page_sizes_kb[node_id] = max(cell.page_size_kb, page_sizes_kb.get(node_id, 0))
        shared_count = len(cell.vcpus & cpus.shared_vcpus)
        for node_id, vcpu_count in _divide_evenly(shared_count, cpu_nodes & memory_nodes or cpu_nodes):
            resources[node_id]["VCPU"] += vcpu_count
    if not nodes or not resources:
        return None
    pins: defaultdict[int, list[int]] = defaultdict(list)
    for cpu in sorted(cpus.pinned & node_by_cpu.keys()):
        pins[node_by_cpu[cpu]].append(cpu)
        resources[node_by_cpu[cpu]]["PCPU"] += 1
    for function_node in virtual_function_nodes:
        if function_node is not None:
            resources[function_node]["SRIOV_NET_VF"] += 1
    return tuple(
        NumaUse(
            node=node_id,
            resources=dict(+amounts),
            page_size_kb=page_sizes_kb.get(node_id),
            pinned_cpus=tuple(pins[node_id]),
            emulator_cpu=cpus.emulator_cpu if cpus.emulator_cpu in pins[node_id] else None,
        )
        for node_id, amounts in sorted(resources.items())
    )


def _iter_cells(domain: Element, online_vcpus: frozenset[int]) -> Iterator[_GuestCell]:
    """Yield the guest's NUMA cells, or the whole guest as one. libvirt writes every size in KiB."""
    default_nodes = _get_ids(domain.find("numatune/memory"), "nodeset")
    cells = domain.findall("cpu/numa/cell")
    if not cells:
        memory_kb = int(domain.findtext("memory", ""))
        yield _GuestCell(online_vcpus, memory_kb, default_nodes, _get_page_size_kb(domain, 0))
    for cell in cells:
        cell_id = int(cell.attrib["id"])
        yield _GuestCell(
            _get_ids(cell, "cpus") & online_vcpus,
            int(cell.attrib["memory"]),
            _get_ids(domain.find(f"numatune/memnode[@cellid='{cell_id}']"), "nodeset") or default_nodes,
            _get_page_size_kb(domain, cell_id),
        )


def _get_page_size_kb(domain: Element, cell_id: int) -> int | None:
    """Return the size of the huge pages behind guest cell `cell_id`, or None for small pages."""
    hugepages = domain.find("memoryBacking/hugepages")
    if hugepages is None:
        return None
    if not len(hugepages):
        [default_size_kb] = re.findall(r"Hugepagesize:\s+(\d+)", MEMINFO_PATH.read_text())
        return int(default_size_kb)
    pages = [page for page in hugepages if cell_id in _get_ids(page, "nodeset")]
    pages += [page for page in hugepages if "nodeset" not in page.attrib]
    return int(pages[0].attrib["size"]) if pages else None


def _get_ids(element: Element | None, attribute: str) -> frozenset[int]:
    return parse_cpu_list("" if element is None else element.get(attribute, ""))


def _divide_evenly(total: int, node_ids: frozenset[int]) -> Iterator[tuple[int, int]]:
    for index, node_id in enumerate(sorted(node_ids)):
        yield node_id, total // len(node_ids) + (index < total % len(node_ids))
