"""Synthetic hosts, for demos, benchmarks and trial fleets."""

from random import Random
from typing import NamedTuple

from steelyard.messages.reports import Device, HostReport, Inventory

SIMULATED_LABEL = "simulated"

_ZONE_COUNT = 3
_HOSTS_PER_RACK = 10
_MIN_NVLINK_GROUP_SIZE = 4


class _Hardware(NamedTuple):
    model: str
    cpu_count: int
    memory_gb: int
    disk_gb: int
    cpu_mhz: int
    hypervisor_version: int
    traits: tuple[str, ...]
    gpu_model: str = ""
    gpu_memory_mb: int = 0
    gpu_count: int = 0


_BASIC_TRAITS = ("HW_CPU_X86_AVX2",)
_MODERN_TRAITS = (*_BASIC_TRAITS, "HW_CPU_X86_AVX512F", "STORAGE_DISK_SSD")

# Each generation's percentage of the fleet.
_GENERATION_WEIGHTS = {
    _Hardware("gen1", 32, 128, 1_800, 2_100, 6_002_000, (*_BASIC_TRAITS, "STORAGE_DISK_HDD")): 20,
    _Hardware("gen2", 48, 256, 1_900, 2_400, 7_002_000, (*_BASIC_TRAITS, "STORAGE_DISK_SSD")): 30,
    _Hardware("gen3", 64, 512, 3_800, 2_600, 8_002_000, _MODERN_TRAITS): 30,
    _Hardware("gen4", 128, 768, 7_600, 2_800, 9_000_000, _MODERN_TRAITS): 15,
    _Hardware("gen4-memory", 96, 1_536, 7_600, 2_700, 9_000_000, _MODERN_TRAITS): 5,
}
_GPU_SERVERS = (
    _Hardware("gpu-t4", 64, 256, 1_900, 2_400, 7_002_000, _MODERN_TRAITS, "Tesla T4", 15_360, 2),
    _Hardware("gpu-l40s", 96, 512, 3_800, 2_600, 8_002_000, _MODERN_TRAITS, "NVIDIA L40S", 46_068, 4),
    _Hardware(
        "gpu-a100", 128, 1_024, 7_600, 2_800, 9_000_000, _MODERN_TRAITS, "NVIDIA A100-SXM4-80GB", 81_920, 8
    ),
)


def generate_hosts(host_count: int, seed: int, *, gpu_share: float = 0.0) -> list[HostReport]:
    """Return `host_count` empty, heterogeneous hosts in three zones, about `gpu_share` of them with GPUs.

    With the same seed, a smaller fleet is a prefix of a larger one.
    """
    rng = Random(seed)
    return [_generate_host(index, rng, gpu_share) for index in range(host_count)]


def _generate_host(host_index: int, rng: Random, gpu_share: float) -> HostReport:
    if rng.random() < gpu_share:
        hardware = rng.choice(_GPU_SERVERS)
    else:
        [hardware] = rng.choices(list(_GENERATION_WEIGHTS), list(_GENERATION_WEIGHTS.values()))
    index_in_zone, zone_index = divmod(host_index, _ZONE_COUNT)
    return HostReport(
        name=f"sim-{host_index + 1:05}",
        zone=f"az{zone_index + 1}",
        cell=f"cell{zone_index + 1}",
        rack=f"az{zone_index + 1}-r{index_in_zone // _HOSTS_PER_RACK + 1:02}",
        inventory={
            "VCPU": Inventory(
                hardware.cpu_count, reserved=4, allocation_ratio=1.0 if hardware.gpu_count else 4.0
            ),
            "MEMORY_MB": Inventory(hardware.memory_gb * 1024, reserved=8_192),
            "DISK_GB": Inventory(hardware.disk_gb, reserved=100),
        },
        traits=hardware.traits,
        labels={"model": hardware.model, SIMULATED_LABEL: "true"},
        metrics={"cpu.percent": round(rng.uniform(0.02, 0.4), 2), "cpu.frequency": hardware.cpu_mhz},
        hypervisor_version=hardware.hypervisor_version,
        devices=tuple(_build_device(hardware, gpu_index) for gpu_index in range(hardware.gpu_count)),
    )


def _build_device(hardware: _Hardware, index: int) -> Device:
    """Return GPU `index`. Each NUMA node has half of the GPUs, linked on the largest servers."""
    gpus_per_node = hardware.gpu_count // 2
    peer_indices = (
        range(index // gpus_per_node * gpus_per_node, index)
        if gpus_per_node >= _MIN_NVLINK_GROUP_SIZE
        else ()
    )
    return Device(
        id=f"gpu{index}",
        model=hardware.gpu_model,
        memory_mb=hardware.gpu_memory_mb,
        numa=index // gpus_per_node,
        links={f"gpu{peer_index}": 100.0 for peer_index in peer_indices},
    )
