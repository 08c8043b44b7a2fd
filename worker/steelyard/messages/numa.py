"""NUMA nodes in reports, requests and selections."""

from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta

from steelyard.messages import limits
from steelyard.messages.base import Amount, Lenient, Positive, Resources, Result, Strict

NodeId = Annotated[int, Meta(ge=0, le=4_096)]
CpuId = Annotated[int, Meta(ge=0, lt=limits.CPUS_PER_HOST)]
CpuIds = Annotated[tuple[CpuId, ...], Meta(max_length=limits.CPUS_PER_HOST)]
PageSizeKey = Annotated[str, Meta(pattern=r"^[1-9][0-9]{0,9}$(?!\n)")]
PageSizeRequest = Literal["small", "large", "any"] | Positive
ThreadPolicy = Literal["prefer", "require"]


class NumaNode(Lenient, frozen=True):
    """One NUMA node of a host.

    `shared_cpus` serve VCPU and `dedicated_cpus` serve PCPU. `siblings` lists the threads of each core.
    `memory_mb` is the allocatable MiB by page size in KiB. `resources` is the part of the host's
    inventory that is attached to the node.
    """

    id: NodeId
    shared_cpus: CpuIds = ()
    dedicated_cpus: CpuIds = ()
    siblings: Annotated[tuple[CpuIds, ...], Meta(max_length=limits.CPUS_PER_HOST)] = ()
    memory_mb: Annotated[dict[PageSizeKey, Amount], Meta(max_length=limits.PAGE_SIZES_PER_NODE)] = {}
    resources: Resources = {}


class NumaRequest(Strict, frozen=True):
    """An instance's NUMA topology. `nodes` is a count, or each node's part of `resources`."""

    nodes: (
        Annotated[int, Meta(ge=1, le=limits.NUMA_NODES_PER_INSTANCE)]
        | Annotated[tuple[Resources, ...], Meta(min_length=1, max_length=limits.NUMA_NODES_PER_INSTANCE)]
    ) = 1
    page_size: PageSizeRequest | None = None
    thread_policy: ThreadPolicy = "prefer"
    isolate_emulator: bool = False
    local_devices: Literal["required", "preferred"] = "required"


class NumaUse(Lenient, frozen=True, omit_defaults=False):
    """What an instance holds on one node. Without `page_size_kb`, its memory is in small pages.

    `emulator_cpu` is the one of `pinned_cpus` that runs the emulator threads, under `isolate_emulator`.
    """

    node: NodeId
    resources: Resources = {}
    page_size_kb: Positive | None = None
    pinned_cpus: CpuIds = ()
    emulator_cpu: CpuId | None = None


class NumaNodeView(Result):
    """A node's capacity and usage by class. `pages_mb` and `used_pages_mb` are by page size in KiB."""

    id: int
    capacity: dict[str, int]
    used: dict[str, int]
    pinned_cpus: list[int]
    pages_mb: dict[str, int]
    used_pages_mb: dict[str, int]


NumaNodes = Annotated[tuple[NumaNode, ...], Meta(max_length=limits.NUMA_NODES_PER_HOST)]
NumaUses = Annotated[tuple[NumaUse, ...], Meta(max_length=limits.NUMA_NODES_PER_HOST)]


def validate_numa_nodes(nodes: Sequence[NumaNode]) -> None:
    """Raise ValueError if `nodes` list a node, a CPU or a sibling thread twice."""
    node_ids = [node.id for node in nodes]
    cpus = [cpu for node in nodes for cpu in node.shared_cpus + node.dedicated_cpus]
    threads = [cpu for node in nodes for core in node.siblings for cpu in core]
    for values, problem in (
        (node_ids, "node {} is listed twice"),
        (cpus, "CPU {} is listed twice in shared_cpus and dedicated_cpus"),
        (threads, "CPU {} is listed twice in siblings"),
    ):
        seen_values: set[int] = set()
        for value in values:
            if value in seen_values:
                raise ValueError("numa_nodes: " + problem.format(value))
            seen_values.add(value)
