"""A fleet in memory whose clock the test moves, driven with plain values."""

import msgspec

from steelyard.messages.codec import decode_message, encode_message
from steelyard.messages.methods import METHODS
from steelyard.service.in_memory import InMemoryService


class InMemoryFleet:
    def __init__(self, *hosts, seed=0, **config):
        self.now = 1_700_000_000.0
        self.service = InMemoryService(lambda: self.now, seed)
        if config:
            self.call_method("set_config", config=config)
        for report in hosts:
            self.call_method("report_host", **report)

    def call_method(self, method, transaction=None, /, **params):
        result = self.service.call_method(
            method, decode_message(encode_message(params), METHODS[method].params), transaction
        )
        return msgspec.json.decode(encode_message(result))

    def place_instances(self, *instances, **params):
        """The hosts of the instances."""
        response = self.call_method("select_destinations", instances=instances, **params)
        return [selection["host"] for selection in response["selections"]]

    def get_host_usage(self, name):
        return {
            key: amount for key, amount in self.call_method("get_host", name=name)["used"].items() if amount
        }

    def get_pool_usage(self, name):
        return self.call_method("get_status")["pools"][name]["DISK_GB"]["used"]


def build_host(name, cpus=8, **extra_fields):
    return {"name": name, "inventory": {"VCPU": {"total": cpus}}, **extra_fields}


def build_pool(name, size, *hosts, **extra_fields):
    return {
        "name": name,
        "kind": "storage",
        "hosts": hosts,
        "inventory": {"DISK_GB": {"total": size}},
        **extra_fields,
    }


def build_huge_page_host(name):
    """Return a report with one node: 8 shared CPUs, and 8 MiB each of small and huge pages."""
    return {
        "name": name,
        "inventory": {"VCPU": {"total": 8}, "MEMORY_MB": {"total": 16}},
        "numa_nodes": [{"id": 0, "shared_cpus": list(range(8)), "memory_mb": {"4": 8, "2048": 8}}],
    }
