"""Loading a snapshot or adopting instances in bulk gives the state that applying records singly does."""

from random import Random

from msgspec.structs import replace

from steelyard.engine.api import Engine
from steelyard.engine.state.records import CONFIG
from steelyard.messages.admin import RemoveHost, SetConfig, SetHost
from steelyard.messages.codec import convert_value
from steelyard.messages.reports import HostReport, Inventory
from tests.benchmarks import workload
from tests.engine.fleets import InMemoryFleet, build_host, build_pool

HOSTS = ["a", "b", 'quote"d', 'quote"', "back\\slash", "é"]


def get_state(fleet):
    hosts = fleet.hosts
    return (
        fleet.records,
        fleet.counters,
        {
            key: (hosts.instance_keys[row], hosts.free["VCPU"][row], hosts.io_ops[row])
            for key, row in hosts.row_by_key.items()
        },
        {
            (group, hosts.keys[row]): count
            for group, counts in fleet.groups.post_move_counts.items()
            for row, count in counts.items()
        },
        [pool.free for pool in fleet.pools.by_index],
        fleet.size_histogram.sizes.counts,
    )


def create_fleet():
    rng = Random(0)
    fleet = InMemoryFleet(
        scheduler={"packing": "defrag"},
        pools=[build_pool("one", 999, "a", 'quote"'), build_pool("two", 999, "b")],
        quotas=[{"project": "p", "limits": {"VCPU": 999, "DISK_GB": 999}}],
    )
    for host in HOSTS:
        listing = [
            {
                "id": f"{host}{index}",
                "resources": {"VCPU": rng.randrange(3), "DISK_GB": 1},
                "project": rng.choice("pq"),
                "group": rng.choice([None, "g"]),
                "task_state": rng.choice([None, "spawning"]),
            }
            for index in range(40)
        ]
        for instances in (listing, listing[1:]):
            fleet.call_method("report_host", **build_host(host, 999, instances=instances))
    fleet.place_instances("claimed", resources={"VCPU": 1}, project="p")
    fleet.place_instances("a1", move=True)
    return fleet.service.engine.fleet


def test_bulk_load_equals_the_original():
    original = create_fleet()
    assert get_state(Engine.from_records(original.records, original.now).fleet) == get_state(original)


def test_adoption_in_bulk_equals_applying_each_record():
    original, engine = create_fleet(), Engine()
    engine.advance_time(original.now)
    for key, text in original.records.items():
        engine.fleet.apply_record(key, text)
    assert get_state(engine.fleet) == get_state(original)


def describe_hosts(hosts):
    columns = [hosts.names, hosts.labels, hosts.limits, hosts.known, hosts.enabled, hosts.hypervisor_version]
    columns += [hosts.zone, hosts.cell, hosts.rack, hosts.traits, hosts.devices.has_devices]
    for table in (hosts.capacity, hosts.free, hosts.max_unit, hosts.nova_capacity):
        columns += [table[name] for name in sorted(table)]
    return {key: [column[row] for column in columns] for key, row in hosts.row_by_key.items()}


def test_hosts_with_equal_hardware_load_and_change_independently():
    reports = workload.generate_fleet(200, instances_per_host=2, gpu_share=0.1)
    original = workload.build_in_memory_service(reports).engine
    original.execute("set_host", SetHost(reports[-1].name, enabled=False))
    copy = Engine.from_records(original.fleet.records, original.fleet.now)
    assert describe_hosts(copy.fleet.hosts) == describe_hosts(original.fleet.hosts)
    for report in reports[:150]:
        changed_report = replace(report, zone=report.name, traits=(), inventory={"VCPU": Inventory(3)})
        for engine in (original, copy):
            engine.execute("report_host", changed_report)
    assert describe_hosts(copy.fleet.hosts) == describe_hosts(original.fleet.hosts)


def test_config_change_charges_instances_as_if_they_were_applied_after_it():
    original, engine = create_fleet(), Engine()
    engine.advance_time(original.now)
    for key, text in sorted(original.records.items(), key=lambda item: item[0] == CONFIG.prefix):
        engine.fleet.apply_record(key, text)
    assert get_state(engine.fleet) == get_state(original)


def test_interrupted_load_can_be_completed():
    original = create_fleet()
    for step_count in (1, 2):
        engine = Engine()
        engine.advance_time(original.now)
        steps = engine.fleet.load_records(original.records)
        for _ in range(step_count):
            next(steps)
        list(engine.fleet.load_records(original.records))
        assert get_state(engine.fleet) == get_state(original)


def test_reset_undoes_every_change():
    original = create_fleet()
    engine = Engine.from_records(original.records, original.now)
    engine.advance_time(original.now + 10_000)
    engine.execute("set_config", SetConfig({}))
    engine.execute("remove_host", RemoveHost("a", force=True))
    engine.execute("report_host", convert_value(build_host("new", 8, instances=[{"id": "x"}]), HostReport))
    engine.reset_to_records(original.records, original.now)
    assert get_state(engine.fleet) == get_state(original)
    assert engine.view.up.sum() == len(HOSTS)
