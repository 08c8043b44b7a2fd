"""Converts between what an instance requested and what it holds, for moves, retries and reports."""

from steelyard.engine.state.numa_topology import DIVIDED_CLASSES, MAX_SMALL_PAGE_KB
from steelyard.engine.state.records import HostAllocation
from steelyard.messages.numa import NumaRequest, NumaUse, PageSizeRequest
from steelyard.messages.placing import Ask


def add_emulator_cpu(resources: dict[str, int], request: NumaRequest | None) -> dict[str, int]:
    """Return the amounts that a request for `resources` claims."""
    if request and request.isolate_emulator:
        return resources | {"PCPU": resources.get("PCPU", 0) + 1}
    return resources


def get_requested_resources(allocation: HostAllocation, ask: Ask | None) -> dict[str, int]:
    """Return the resources of `allocation` without the emulator's PCPU. `ask` is None if it was adopted."""
    pcpu_count = allocation.resources.get("PCPU", 0)
    if ask is None:
        guest_cpu_count = sum(len(set(use.pinned_cpus) - {use.emulator_cpu}) for use in allocation.numa)
        has_emulator_cpu = any(use.emulator_cpu is not None for use in allocation.numa)
    else:
        guest_cpu_count = (ask.resources or {}).get("PCPU", 0)
        has_emulator_cpu = ask.numa is not None and ask.numa.isolate_emulator
    # A report may or may not count the emulator's CPU.
    if has_emulator_cpu and pcpu_count > guest_cpu_count:
        return allocation.resources | {"PCPU": pcpu_count - 1}
    return allocation.resources


def merge_reported_uses(
    known: tuple[NumaUse, ...], reported: tuple[NumaUse, ...] | None
) -> tuple[NumaUse, ...]:
    """Return the `reported` uses, with what they omit taken from the `known` use of the same node."""
    if reported is None:
        return known
    known_by_node = {use.node: use for use in known}
    merged = []
    for use in reported:
        previous = known_by_node.pop(use.node, use)
        cpus = use.pinned_cpus or previous.pinned_cpus
        emulator_cpu = previous.emulator_cpu if use.emulator_cpu is None else use.emulator_cpu
        merged.append(
            NumaUse(
                use.node,
                _merge_resources(previous, use),
                use.page_size_kb or previous.page_size_kb,
                tuple(sorted(set(cpus))),
                emulator_cpu if emulator_cpu in cpus else None,
            )
        )
    return tuple(merged)


def _merge_resources(known: NumaUse, reported: NumaUse) -> dict[str, int]:
    """A host need not know on which node an instance's attached units are, so those are kept."""
    attached = {name: amount for name, amount in known.resources.items() if name not in DIVIDED_CLASSES}
    return attached | (reported.resources or known.resources)


def infer_numa_request(allocation: HostAllocation) -> NumaRequest | None:
    """Return the request that reproduces the NUMA topology of an adopted instance."""
    if not allocation.numa:
        return None
    parts = [{name: use.resources.get(name, 0) for name in DIVIDED_CLASSES} for use in allocation.numa]
    for part, use in zip(parts, allocation.numa, strict=True):
        if use.pinned_cpus:
            part["PCPU"] = len(set(use.pinned_cpus) - {use.emulator_cpu})
    resources = get_requested_resources(allocation, None)
    is_complete = all(sum(part[name] for part in parts) == resources.get(name, 0) for name in DIVIDED_CLASSES)
    sizes_kb = {use.page_size_kb or 0 for use in allocation.numa}
    page_size: PageSizeRequest | None = None
    if max(sizes_kb) > MAX_SMALL_PAGE_KB:
        page_size = max(sizes_kb) if len(sizes_kb) == 1 else "any"
    return NumaRequest(
        nodes=tuple(parts) if is_complete and any(part != parts[0] for part in parts) else len(parts),
        page_size=page_size,
        isolate_emulator=any(use.emulator_cpu is not None for use in allocation.numa),
    )
