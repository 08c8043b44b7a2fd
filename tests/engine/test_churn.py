"""Instances come and go by the thousand, and leave nothing behind."""

from contextlib import suppress
from random import Random

from steelyard import NoValidHost
from tests.engine.fleets import InMemoryFleet, build_host

DEVICES = [{"id": f"g{number}", "memory_mb": 16_000, "used_memory_mb": 300 * number} for number in range(3)]
ASKS = [
    {"devices": [{"memory_percent": 33.3, "cores": 7}]},
    {"devices": [{"memory_mb": 1_001, "count": 2}, {"memory_mb": 77, "cores": 13}]},
    {"devices": [{"memory_mb": 10}], "init_devices": [{"memory_mb": 5_000, "cores": 50}]},
    {"devices": [{"exclusive": True}]},
]


def test_only_reported_usage_remains_on_shared_devices():
    rng, instances_by_host, placed_count = Random(0), {name: [] for name in "abc"}, 0
    fleet = InMemoryFleet(*(build_host(name, 99, devices=DEVICES) for name in instances_by_host))
    initial_hosts, initial_record_count = fleet.call_method("list_hosts"), len(fleet.service.fleet.records)
    assert [device["used"]["memory_mb"] for device in initial_hosts["hosts"][0]["devices"]] == [0, 300, 600]

    def send_report(name):
        reported_instances = [
            {"id": instance, "resources": {"VCPU": 1}} for instance in instances_by_host[name]
        ]
        fleet.call_method(
            "report_host", **build_host(name, 99, devices=DEVICES, instances=reported_instances)
        )

    for instance in map(str, range(2_500)):
        fleet.now += 1
        with suppress(NoValidHost):
            (name,) = fleet.place_instances(instance, resources={"VCPU": 1}, **rng.choice(ASKS))
            instances_by_host[name].append(instance)
            placed_count += 1
        for name in instances_by_host:
            if len(instances_by_host[name]) > rng.randint(0, 5):
                stopped_instance = instances_by_host[name].pop(0)
                if rng.random() < 0.5 or stopped_instance == instance:
                    fleet.call_method("release", instances=[stopped_instance])
            send_report(name)
    for name in instances_by_host:
        instances_by_host[name].clear()
        send_report(name)
    assert placed_count > 2_000
    assert fleet.call_method("list_hosts") == initial_hosts

    fleet.now += 601
    for name in instances_by_host:
        fleet.call_method("report_host", **build_host(name, 99, devices=DEVICES))
    assert len(fleet.service.fleet.records) == initial_record_count
