"""The fleet and the config on which api_latency times every method and command."""

from random import Random

from msgspec.structs import replace

from steelyard.messages.codec import convert_value
from steelyard.messages.reports import HostReport, ListedInstance
from tests.benchmarks import workload
from tests.engine.numa.hosts import GIB_PAGES, build_node, build_numa_host

# Each NUMA host has one unit of it, so that a few instances can exhaust the class.
SCARCE_CLASS = "CUSTOM_LICENSE"
QUOTA_PROJECT = "limited"
CONFIG = {
    # No agent sends heartbeats.
    "scheduler": {"host_down_after_s": 86_400},
    "flavors": [{"name": f"size-{index}", "resources": size} for index, size in enumerate(workload.FLAVORS)],
    "tags": [{"name": "free-memory", "when": "host.free_mem_size > 300000"}],
    "quotas": [{"project": QUOTA_PROJECT, "limits": {"VCPU": 10**6}}],
}

_MIN_HOSTS_PER_KIND = 10
_HOSTS_PER_PROJECT, _GROUPS_PER_PROJECT, _GROUP_MEMBER_SHARE = 20, 8, 0.15


def generate_reports(host_count: int, *, has_projects: bool = False) -> list[HostReport]:
    """Return hosts with ten instances each; 2% have GPUs, and 1% are empty NUMA hosts, or about ten.

    With `has_projects`, every instance has a project and a name, and 15% of them are in groups.
    """
    numa_count = max(host_count // 100, _MIN_HOSTS_PER_KIND)
    gpu_share = max(0.02, _MIN_HOSTS_PER_KIND / host_count)
    reports = workload.generate_fleet(host_count - numa_count, instances_per_host=10, gpu_share=gpu_share)
    if has_projects:
        random, project_count = Random(1), host_count // _HOSTS_PER_PROJECT
        reports = [
            replace(
                report,
                instances=tuple(_assign_project(item, random, project_count) for item in report.instances),
            )
            for report in reports
        ]
    return reports + [_build_numa_report(index) for index in range(numa_count)]


def _assign_project(instance: ListedInstance, random: Random, project_count: int) -> ListedInstance:
    is_member = random.random() < _GROUP_MEMBER_SHARE
    return replace(
        instance,
        project=f"project-{random.randrange(project_count)}",
        group=f"group-{random.randrange(_GROUPS_PER_PROJECT)}" if is_member else None,
        name=f"server-{random.getrandbits(32):08x}",
    )


def _build_numa_report(index: int) -> HostReport:
    memory_mb = {"4": 65_536, GIB_PAGES: 65_536}
    nodes = [build_node(node_id, shared=8, dedicated=16, memory_mb=memory_mb) for node_id in range(2)]
    report = build_numa_host(
        f"numa-{index:04}", *nodes, zone="az1", rack=f"numa-r{index // 5}", instances=[], boot="first", seq=1
    )
    report["inventory"][SCARCE_CLASS] = {"total": 1}
    return convert_value(report, HostReport)
