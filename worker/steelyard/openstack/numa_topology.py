"""The guest NUMA topology that a flavor's `hw:*` extra specs and an image's properties request."""

import re
from typing import Any

from steelyard.messages.errors import InvalidRequest
from steelyard.openstack.request_spec import GuestCell, GuestTopology, RequestSpec, is_true
from steelyard.util.cpu_lists import parse_cpu_list

# Nova stores a symbolic page size as a negative number.
_PAGE_SIZE_CODES = {"small": -1, "large": -2, "any": -3}
_PAGE_SIZE_NAMES = {code: name for name, code in _PAGE_SIZE_CODES.items()}
_PAGE_SIZE_PATTERN = re.compile(r"(\d{1,10})(?:([KMG])i?B)?", re.ASCII)
_KIB_PER_UNIT = {None: 1, "K": 1, "M": 1024, "G": 1024**2}
_PCPU_KEY_PATTERN = re.compile(r"resources\d*:PCPU")
_MAX_VCPUS = 10_000
_PINNED_POLICIES = ("dedicated", "mixed")
_THREAD_POLICY_BY_TRAIT = {"required": "require", "forbidden": "isolate"}


def get_cpu_policy(spec: RequestSpec) -> str | None:
    """Return the value of `hw:cpu_policy` or its image property."""
    return _get_choice(spec, "hw:cpu_policy", ("shared", *_PINNED_POLICIES))


def get_thread_policy(spec: RequestSpec) -> str | None:
    """Return the value of `hw:cpu_thread_policy` or its image property."""
    return _get_choice(spec, "hw:cpu_thread_policy", ("prefer", "isolate", "require"))


def compute_pinning_resources(spec: RequestSpec) -> dict[str, int]:
    """Return the VCPU and PCPU amounts that `hw:cpu_policy` implies, or {} if it pins no CPU."""
    if (policy := get_cpu_policy(spec)) not in _PINNED_POLICIES:
        return {}
    pinned_count = len(_get_pinned_cpus(spec, policy))
    amounts = {"PCPU": pinned_count + (_get_emulator_policy(spec) == "isolate")}
    return amounts | ({"VCPU": spec.flavor.vcpus - pinned_count} if policy == "mixed" else {})


def build_guest_topology(spec: RequestSpec) -> GuestTopology | None:
    """Return the topology that Nova's API derives from the extra specs of `spec.flavor`, if any."""
    extra_specs = spec.flavor.extra_specs
    requests_pcpu = any(
        _PCPU_KEY_PATTERN.fullmatch(key) and value.strip("0 ") for key, value in extra_specs.items()
    )
    policy = "dedicated" if requests_pcpu else get_cpu_policy(spec)
    page_size = _parse_page_size(extra_specs.get("hw:mem_page_size"))
    if not (policy in _PINNED_POLICIES or page_size or extra_specs.keys() & {"hw:numa_nodes", "hw:pmem"}):
        return None
    thread_policy = get_thread_policy(spec) or _THREAD_POLICY_BY_TRAIT.get(
        extra_specs.get("trait:HW_CPU_HYPERTHREADING", "")
    )
    pinned_cpus = _get_pinned_cpus(spec, policy)
    cells = tuple(
        GuestCell(memory_mb, cpus - pinned_cpus, cpus & pinned_cpus, page_size, policy, thread_policy)
        for cpus, memory_mb in _split_into_cells(spec)
    )
    return GuestTopology(cells, _get_emulator_policy(spec))


def get_page_size(cell: GuestCell) -> str | int | None:
    """Return the page size that `cell` requests: "small", "large", "any" or KiB."""
    return _PAGE_SIZE_NAMES.get(cell.pagesize or 0, cell.pagesize or None)


def build_numa_request(topology: GuestTopology, pci_policy: str | None = None) -> dict[str, Any]:
    """Return the `numa` field of a Steelyard request for `topology`, without keys at their defaults.

    `pci_policy` is the value of `hw:pci_numa_affinity_policy`.
    """
    first_cell = topology.cells[0]
    node_resources = [
        {name: amount for name, amount in cell.resources.items() if amount} for cell in topology.cells
    ]
    is_symmetric = all(resources == node_resources[0] for resources in node_resources)
    is_pinned = any(cell.pcpuset for cell in topology.cells)
    optional_fields = {
        "page_size": get_page_size(first_cell),
        "thread_policy": is_pinned and first_cell.cpu_thread_policy == "require" and "require",
        "isolate_emulator": is_pinned and topology.emulator_threads_policy == "isolate",
        "local_devices": pci_policy == "preferred" and "preferred",
    }
    return {
        "nodes": len(node_resources) if is_symmetric else node_resources,
        **{key: value for key, value in optional_fields.items() if value},
    }


def _get_choice(spec: RequestSpec, key: str, choices: tuple[str, ...]) -> str | None:
    value: str | None = spec.get_feature(key)
    if value is not None and value not in choices:
        raise InvalidRequest(f"{key} must be one of {', '.join(choices)}")
    # An image may strengthen a flavor's `prefer`.
    return spec.image_properties.get(key.replace(":", "_"), value) if value == "prefer" else value


def _get_emulator_policy(spec: RequestSpec) -> str | None:
    return _get_choice(spec, "hw:emulator_threads_policy", ("share", "isolate"))


def _get_guest_cpus(spec: RequestSpec) -> frozenset[int]:
    if not 0 < spec.flavor.vcpus <= _MAX_VCPUS:
        raise InvalidRequest(f"a flavor with a NUMA topology must have 1 to {_MAX_VCPUS:,} vCPUs")
    return frozenset(range(spec.flavor.vcpus))


def _get_pinned_cpus(spec: RequestSpec, policy: str | None) -> frozenset[int]:
    """Return the guest CPUs that are pinned under the CPU policy `policy`."""
    guest_cpus, extra_specs = _get_guest_cpus(spec), spec.flavor.extra_specs
    if policy != "mixed":
        return guest_cpus if policy == "dedicated" else frozenset()
    if mask := extra_specs.get("hw:cpu_dedicated_mask"):
        return _parse_cpu_set(mask, "hw:cpu_dedicated_mask", guest_cpus)
    if not is_true(extra_specs.get("hw:cpu_realtime")):
        raise InvalidRequest("hw:cpu_policy=mixed requires hw:cpu_dedicated_mask or hw:cpu_realtime")
    mask = spec.image_properties.get("hw_cpu_realtime_mask") or extra_specs.get("hw:cpu_realtime_mask")
    return _parse_cpu_set(mask, "hw:cpu_realtime_mask", guest_cpus) if mask else guest_cpus


def _parse_cpu_set(text: str, key: str, guest_cpus: frozenset[int]) -> frozenset[int]:
    """Return the CPUs in `text`, the value of `key`, which must be some of `guest_cpus`."""
    try:
        cpus = parse_cpu_list(text, guest_cpus)
    except ValueError as error:
        raise InvalidRequest(f"{key} {error}") from None
    if not cpus or not cpus <= guest_cpus:
        raise InvalidRequest(f"{key} must select CPUs from 0 to {len(guest_cpus) - 1}")
    return cpus


def _parse_page_size(text: str | None) -> int | None:
    """Return the size in KiB, or a value of `_PAGE_SIZE_CODES`."""
    if not text or text in _PAGE_SIZE_CODES:
        return _PAGE_SIZE_CODES.get(text or "")
    if not (match := _PAGE_SIZE_PATTERN.fullmatch(text)):
        raise InvalidRequest("hw:mem_page_size must be small, large, any or a size such as 2048 or 2MB")
    return int(match[1]) * _KIB_PER_UNIT[match[2]]


def _parse_positive_integer(text: str, key: str) -> int:
    if not re.fullmatch(r"\s*0*[1-9][0-9]{0,9}\s*", text):
        raise InvalidRequest(f"{key} must be a positive integer")
    return int(text)


def _split_into_cells(spec: RequestSpec) -> list[tuple[frozenset[int], int]]:
    """Return the guest CPUs and the memory in MiB of each cell."""
    flavor, extra_specs, guest_cpus = spec.flavor, spec.flavor.extra_specs, _get_guest_cpus(spec)
    cell_count = _parse_positive_integer(extra_specs.get("hw:numa_nodes", "1"), "hw:numa_nodes")
    if not extra_specs.keys() & {"hw:numa_cpus.0", "hw:numa_mem.0"}:
        if flavor.vcpus % cell_count or flavor.memory_mb % cell_count:
            raise InvalidRequest(f"hw:numa_nodes={cell_count} does not divide the vCPUs and memory evenly")
        cpu_count = flavor.vcpus // cell_count
        return [
            (frozenset(range(start, start + cpu_count)), flavor.memory_mb // cell_count)
            for start in range(0, flavor.vcpus, cpu_count)
        ]
    cells = []
    for index in range(cell_count):
        cpu_key, memory_key = f"hw:numa_cpus.{index}", f"hw:numa_mem.{index}"
        cpus = _parse_cpu_set(extra_specs.get(cpu_key, ""), cpu_key, guest_cpus)
        cells.append((cpus, _parse_positive_integer(extra_specs.get(memory_key, ""), memory_key)))
    if sorted(cpu for cpus, _ in cells for cpu in cpus) != sorted(guest_cpus):
        raise InvalidRequest("hw:numa_cpus.N must assign each vCPU to exactly one node")
    if sum(memory_mb for _, memory_mb in cells) != flavor.memory_mb:
        raise InvalidRequest(f"hw:numa_mem.N must sum to the flavor's {flavor.memory_mb} MiB")
    return cells
