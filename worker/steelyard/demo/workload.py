"""The demo's workload: many small VMs, a few large ones, and some GPU jobs."""

from random import Random
from typing import Any, NamedTuple


class InstanceProfile(NamedTuple):
    name: str
    instance_count: int
    vcpus: int
    memory_gb: int
    disk_gb: int
    gpu_description: str = ""
    device_request: dict[str, int] | None = None

    @property
    def size_description(self) -> str:
        return f"{self.vcpus} vCPUs and {self.memory_gb:,} GiB"

    @property
    def ask(self) -> dict[str, Any]:
        resources = {"VCPU": self.vcpus, "MEMORY_MB": self.memory_gb * 1024, "DISK_GB": self.disk_gb}
        return {
            "project": "demo",
            "resources": resources,
            "devices": [self.device_request] if self.device_request else None,
        }


WEB = InstanceProfile("web", 500, 2, 4, 20)
APP = InstanceProfile("app", 300, 4, 16, 80)
BUILD = InstanceProfile("build", 120, 16, 32, 160)
DATABASE = InstanceProfile("database", 40, 16, 128, 600)
INFERENCE = InstanceProfile("inference", 24, 4, 16, 40, "6 GiB and 25%", {"memory_mb": 6_144, "cores": 25})
TRAINING = InstanceProfile("training", 4, 16, 64, 200, "2 whole GPUs", {"count": 2})
INSTANCE_PROFILES = (WEB, APP, BUILD, DATABASE, INFERENCE, TRAINING)


def generate_arrivals() -> list[tuple[str, InstanceProfile]]:
    """Return each instance's id and profile, in arrival order."""
    requests = [
        (f"demo-{profile.name}-{index + 1}", profile)
        for profile in INSTANCE_PROFILES
        for index in range(profile.instance_count)
    ]
    Random(0).shuffle(requests)
    return requests
