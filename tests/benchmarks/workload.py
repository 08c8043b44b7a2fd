"""The synthetic fleet and requests that the benchmarks share."""

import itertools
import time
import uuid
from collections.abc import Iterator
from random import Random
from typing import Any

from msgspec.structs import replace

from steelyard.agent.synthetic_hosts import generate_hosts
from steelyard.messages.reports import HostReport, ListedInstance
from steelyard.service.in_memory import InMemoryService

Json = dict[str, Any]

# CPUs, GiB of memory and of disk, and the relative frequency of each size.
_FLAVOR_WEIGHTS = {
    (1, 2, 20): 10,
    (2, 4, 40): 20,
    (2, 8, 40): 15,
    (4, 8, 80): 15,
    (4, 16, 80): 15,
    (8, 16, 160): 10,
    (8, 32, 160): 10,
    (16, 64, 320): 5,
}
FLAVORS = [
    {"VCPU": cpus, "MEMORY_MB": memory * 1024, "DISK_GB": disk} for cpus, memory, disk in _FLAVOR_WEIGHTS
]
_CUMULATIVE_WEIGHTS = list(itertools.accumulate(_FLAVOR_WEIGHTS.values()))


def generate_flavors(random: Random) -> Iterator[dict[str, int]]:
    while True:
        yield from random.choices(FLAVORS, cum_weights=_CUMULATIVE_WEIGHTS, k=1_000)


def generate_instance_ids(random: Random) -> Iterator[str]:
    """Return ids of the length of a UUID that are cheap to generate."""
    prefix = str(uuid.UUID(int=random.getrandbits(128)))[:24]
    return (f"{prefix}{index:012x}" for index in itertools.count())


def generate_fleet(
    host_count: int,
    *,
    utilization: float = 0.5,
    instances_per_host: int | None = None,
    seed: int = 1,
    gpu_share: float = 0,
) -> list[HostReport]:
    """Return heterogeneous hosts whose scarcest class is used to `utilization` on average.

    With `instances_per_host`, every host has that many instances instead.
    """
    random = Random(seed)
    flavors, instance_ids, max_deviation = (
        generate_flavors(random),
        generate_instance_ids(random),
        min(utilization, 1 - utilization) * 0.6,
    )
    reports = []
    for host in generate_hosts(host_count, seed, gpu_share=gpu_share):
        target_utilization = (
            0.95
            if instances_per_host
            else random.uniform(utilization - max_deviation, utilization + max_deviation)
        )
        free_capacity = {
            name: inventory.capacity * target_utilization for name, inventory in host.inventory.items()
        }
        instances: list[ListedInstance] = []
        while len(instances) != instances_per_host:
            # The smaller sizes, so that the smallest hosts can hold that many.
            flavor = random.choice(FLAVORS[:4]) if instances_per_host else next(flavors)
            if all(free_capacity[name] >= amount for name, amount in flavor.items()):
                free_capacity = {name: remaining - flavor[name] for name, remaining in free_capacity.items()}
                instances.append(ListedInstance(next(instance_ids), flavor))
            elif (
                free_capacity["MEMORY_MB"] < 8_192
                or free_capacity["DISK_GB"] < 80
                or free_capacity["VCPU"] < 4
            ):
                break
        reports.append(replace(host, instances=tuple(instances), boot="first", seq=1))
    return reports


def build_in_memory_service(reports: list[HostReport]) -> InMemoryService:
    now = time.time()
    service = InMemoryService(lambda: now, seed=1)
    for report in reports:
        service.call_method("report_host", report)
    return service


def build_rules_config(hosts: list[HostReport], random: Random) -> Json:
    """50 tags of which 10 are dynamic, 100 policies and 200 aggregates."""
    host_names = [host.name for host in hosts]

    def sample_hosts(fraction: float) -> list[str]:
        return random.sample(host_names, max(int(len(host_names) * fraction), 1))

    defaults = ["exclude"] * 10 + ["prefer"] * 5 + ["avoid"] * 5 + ["none"] * 20
    tags: list[Json] = [
        {
            "name": f"tag-{index}",
            "default": default,
            "members": sample_hosts(0.01 if default == "exclude" else 0.05),
        }
        for index, default in enumerate(defaults)
    ]
    dynamic_tags = [
        ("avoid", "host.free_cpu_count < 10 || host.free_mem_size < 2048"),
        ("avoid", "host.free_disk_gb < 200"),
        ("avoid", "host.io_ops > 8"),
        ("avoid", "host.metrics['cpu.percent'] > 0.38"),
        ("avoid", "host.free_mem_size / host.mem_size < 0.1"),
        ("exclude", "host.instance_count >= 200"),
        ("exclude", "host.free_mem_size < 1024 && host.labels.model == 'gen1'"),
        ("none", "host.free_cpu_count > 100"),
        ("none", "'STORAGE_DISK_SSD' in host.traits && host.free_disk_gb > 1000"),
        ("none", "host.zone == 'az1' && host.instance_count < 10"),
    ]
    tags += [
        {"name": f"dynamic-{index}", "default": default, "when": condition}
        for index, (default, condition) in enumerate(dynamic_tags)
    ]
    policies = [
        {
            "name": f"policy-{index}",
            "when": f"request.project == 'project-{index}'"
            if index < 90
            else f"request.mem_size > {index * 600}",
            "tag": random.choice(tags)["name"],
            "strategy": random.choice(["prefer", "avoid"]),
        }
        for index in range(100)
    ]
    aggregates = [
        {
            "name": f"aggregate-{index}",
            "hosts": sample_hosts(0.005),
            "metadata": {
                f"{random.choice(['ram', 'cpu', 'disk'])}_weight_multiplier": str(random.choice([-1, 0.5, 2]))
            },
        }
        for index in range(200)
    ]
    return {"tags": tags, "policies": policies, "aggregates": aggregates}


def build_zone_pools_config(hosts: list[HostReport]) -> Json:
    hosts_by_zone: dict[str | None, list[str]] = {}
    for host in hosts:
        hosts_by_zone.setdefault(host.zone, []).append(host.name)
    pools = [
        {
            "name": zone,
            "kind": "storage",
            "hosts": host_names,
            "inventory": {"DISK_GB": {"total": 6_000 * len(host_names)}},
        }
        for zone, host_names in hosts_by_zone.items()
    ]
    return {"pools": pools}


def build_group_fields(index: int) -> Json:
    """The project and group of one of 20,000 groups, which 200 projects own."""
    policy = ("anti-affinity", "anti-affinity", "soft-anti-affinity", "soft-affinity", "affinity")[
        index // 200 % 5
    ]
    scope = "rack" if index // 1_000 % 4 == 0 else "host"
    return {
        "project": f"project-{index % 200}",
        "group": {"name": f"group-{index}", "policy": policy, "scope": scope},
    }
