"""The synthetic fleet and its requests. Demand slightly exceeds the capacity of every resource."""

from random import Random
from typing import Any

Json = dict[str, Any]

VCPUS_PER_HOST = 48
POOL_GB = 1_500
DEVICE_CAPACITY = {"slots": 4, "cores": 100, "memory_mb": 1_000}
MAX_MEMBERS_PER_RACK = 2
OWNER_PROJECT = "owner"
QUOTA_PROJECT, QUOTA_VCPUS = "limited", 40
RESERVATION = {"name": "gold", "project": "gold", "count": 8, "resources": {"VCPU": 4}}

RACK_BY_HOST = {f"host{number:02}": f"rack{number % 6}" for number in range(48)}
HOSTS = list(RACK_BY_HOST)
RESERVED_HOSTS = HOSTS[:4]
GPU_HOSTS = HOSTS[4:12]
# The agents of the others list no instances, so no report can hide that a claim there was lost.
HOSTS_REPORTING_INSTANCES = set(HOSTS[::2])
PREEMPTION_HOSTS = HOSTS[-4:]
POOLS = {"east": HOSTS[:24], "west": HOSTS[24:]}


def build_report(host: str) -> Json:
    devices = [{"id": f"gpu{index}", **DEVICE_CAPACITY} for index in range(2 if host in GPU_HOSTS else 0)]
    return {
        "name": host,
        "rack": RACK_BY_HOST[host],
        "inventory": {"VCPU": {"total": VCPUS_PER_HOST}},
        "devices": devices,
    }


def build_config(subset_size: int) -> Json:
    inventory = {"DISK_GB": {"total": POOL_GB}}
    return {
        # Tombstones are kept for this long. The default would outlast the soak, and look like a leak.
        "scheduler": {"claim_ttl_s": 60},
        "filter_scheduler": {"host_subset_size": subset_size},
        "pools": [
            {"name": name, "kind": "storage", "hosts": POOLS[name], "inventory": inventory} for name in POOLS
        ],
        "quotas": [{"project": QUOTA_PROJECT, "limits": {"VCPU": QUOTA_VCPUS}}],
        "tags": [{"name": "reserved", "default": "exclude", "members": RESERVED_HOSTS}],
        "policies": [
            {
                "name": OWNER_PROJECT,
                "when": f"request.project == '{OWNER_PROJECT}'",
                "tag": "reserved",
                "strategy": "prefer",
            }
        ],
    }


def generate_request(rng: Random) -> Json:
    resources, sample = {"VCPU": rng.choice((1, 2, 4))}, rng.random()
    if sample < 0.15:
        return {"resources": resources | {"DISK_GB": 20}}
    if sample < 0.20:
        return {"resources": resources, "devices": [{"memory_mb": rng.choice((200, 400)), "cores": 30}]}
    if sample < 0.25:
        anti_affinity = {"policy": "anti-affinity", "scope": "rack", "max_members": MAX_MEMBERS_PER_RACK}
        return {
            "resources": resources,
            "group": {"name": f"anti-affinity-{rng.randrange(4)}", **anti_affinity},
        }
    if sample < 0.27:
        return {
            "resources": resources,
            "group": {"name": f"affinity-{rng.randrange(8)}", "policy": "affinity"},
        }
    if sample < 0.31:
        return {"resources": resources, "project": QUOTA_PROJECT}
    if sample < 0.34:
        return {"resources": resources, "project": RESERVATION["project"], "reservation": RESERVATION["name"]}
    return {"resources": resources, "project": OWNER_PROJECT if sample < 0.44 else "other"}
