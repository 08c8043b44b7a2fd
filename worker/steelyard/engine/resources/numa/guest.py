"""An instance's NUMA topology, derived from its request."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from steelyard.engine.state.numa_topology import DIVIDED_CLASSES
from steelyard.messages.errors import InvalidRequest
from steelyard.messages.numa import NumaRequest


class GuestNode(NamedTuple):
    """What an instance needs of one host node. `pcpus` excludes the emulator's CPU.

    `attached` has the amounts of other classes that this node must supply, if the host's nodes list them.
    """

    vcpus: int
    pcpus: int
    memory_mb: int
    page_size: str | int | None = None
    requires_siblings: bool = False
    has_emulator_cpu: bool = False
    may_overcommit_memory: bool = False
    attached: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True)
class GuestTopology:
    """`attached` has the amounts that any of the instance's host nodes may supply."""

    nodes: tuple[GuestNode, ...]
    attached: tuple[tuple[str, int], ...] = ()

    @cached_property
    def pin_count(self) -> int:
        return sum(node.pcpus + node.has_emulator_cpu for node in self.nodes)

    @cached_property
    def memory_mb(self) -> int:
        return sum(node.memory_mb for node in self.nodes)

    @cached_property
    def is_uniform(self) -> bool:
        return len(set(self.nodes)) == 1

    def list_attached_classes(self) -> list[str]:
        amounts = [self.attached, *(node.attached for node in self.nodes)]
        return sorted({name for items in amounts for name, _ in items})


def build_guest_topology(resources: Mapping[str, int], request: NumaRequest) -> GuestTopology:
    """Divide `resources` over nodes as `request` says. Raise InvalidRequest if they do not add up."""
    parts = _divide_evenly(resources, request.nodes) if isinstance(request.nodes, int) else request.nodes
    attached = []
    for name in sorted({*resources, *(name for part in parts for name in part)}):
        total, divided = resources.get(name, 0), sum(part.get(name, 0) for part in parts)
        if divided > total or (divided < total and name in DIVIDED_CLASSES):
            raise InvalidRequest(
                f"numa.nodes: the parts have {divided:,} {name} in all, but resources has {total:,}"
            )
        if divided < total:
            attached.append((name, total - divided))
    is_pinned = bool(resources.get("PCPU")) or request.isolate_emulator
    nodes = tuple(
        GuestNode(
            vcpus=part.get("VCPU", 0),
            pcpus=part.get("PCPU", 0),
            memory_mb=part.get("MEMORY_MB", 0),
            page_size=request.page_size,
            requires_siblings=request.thread_policy == "require",
            has_emulator_cpu=request.isolate_emulator and index == 0,
            may_overcommit_memory=request.page_size is None and not is_pinned,
            attached=tuple(
                item for item in sorted(part.items()) if item[1] and item[0] not in DIVIDED_CLASSES
            ),
        )
        for index, part in enumerate(parts)
    )
    return GuestTopology(nodes, tuple(attached))


def _divide_evenly(resources: Mapping[str, int], node_count: int) -> tuple[dict[str, int], ...]:
    part = {}
    for name in DIVIDED_CLASSES:
        part[name], remainder = divmod(resources.get(name, 0), node_count)
        if remainder:
            raise InvalidRequest(
                f"numa.nodes: {resources[name]:,} {name} cannot be divided evenly over {node_count} nodes; "
                "give a list with each node's part"
            )
    return (part,) * node_count
