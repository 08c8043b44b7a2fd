"""What `defrag` learns and how it chooses, through the public API."""

import random
from contextlib import asynccontextmanager
from itertools import count

import msgspec
import numpy as np
import pytest

import steelyard
from steelyard.engine.resources.devices import DeviceAllocator, compute_stranded_capacity
from steelyard.engine.resources.devices.bin_packing import pack_fractions
from steelyard.engine.resources.devices.pricing import get_prices
from steelyard.engine.state.device_states import DeviceState
from steelyard.engine.state.device_usage import Amounts
from steelyard.engine.state.record_type import encode_json
from steelyard.messages.config import Devices
from steelyard.messages.devices import DeviceEntry
from steelyard.messages.fleet_file import FleetFile
from steelyard.messages.placing import Ask
from steelyard.messages.reports import Device, DeviceUse
from tests.benchmarks.gpu_churn import simulate_churn
from tests.benchmarks.gpu_packing import fill_cluster
from tests.benchmarks.trace import Node, Pod
from tests.engine.devices.tables import add_device_usage, build_host_table

NAMES = map(str, count())


def build_host_report(name, *used_mb, cpus=64, model="X", memory_mb=1000):
    """Return a host with one device per amount in `used_mb`. Its instances fill the histogram."""
    return {
        "name": name,
        "inventory": {"VCPU": {"total": cpus}},
        "devices": [
            {"id": f"g{index}", "model": model, "memory_mb": memory_mb} for index in range(len(used_mb))
        ],
        "instances": [
            {"id": next(NAMES), "resources": {"VCPU": 4}, "devices": [{"id": f"g{index}", "memory_mb": used}]}
            for index, used in enumerate(used_mb)
            if used
        ],
    }


@asynccontextmanager
async def create_fleet(*hosts):
    async with steelyard.embedded(msgspec.convert({"hosts": hosts}, FleetFile), seed=1) as client:
        yield client


async def place_instance(client, *entries, cpus=4, **overrides):
    request = {"instances": [next(NAMES)], "resources": {"VCPU": cpus}, "devices": list(entries), **overrides}
    (selection,) = (await client.call("select_destinations", request))["selections"]
    return selection["host"], *(use["id"] for use in selection["devices"])


async def test_defrag_preserves_gap_that_fits_common_request():
    async with create_fleet(
        build_host_report("a", 500, 300), build_host_report("sample", *[500] * 8, cpus=32)
    ) as client:
        assert await place_instance(client, {"memory_mb": 200}, device_policy="binpack", dry_run=True) == (
            "a",
            "g0",
        )
        assert await place_instance(client, {"memory_mb": 200}) == ("a", "g1")


async def test_small_sample_does_not_fragment_unused_device():
    async with create_fleet(build_host_report("a", 0, 0), build_host_report("sample", 0)) as client:
        await place_instance(client, {"memory_mb": 100, "cores": 25}, force_hosts=["sample"])
        half = await place_instance(client, {"memory_mb": 500, "cores": 50}, force_hosts=["a"])
        assert await place_instance(client, {"memory_mb": 500}, force_hosts=["a"]) == half


async def test_cpu_only_job_preserves_cpus_for_free_devices():
    hosts = (
        build_host_report("cpu-bound", *[0] * 8, cpus=34),
        build_host_report("cpu-rich", 0, cpus=20),
        build_host_report("sample", 1000, cpus=4),
    )
    async with create_fleet(*hosts) as client:
        assert await place_instance(client, cpus=12) == ("cpu-rich",)
        assert await place_instance(client, cpus=12) == ("cpu-bound",)


async def test_cpus_are_preserved_with_empty_request_histogram():
    async with create_fleet(
        build_host_report("cpu-bound", *[0] * 8, cpus=40), build_host_report("cpu-rich", 0, cpus=32)
    ) as client:
        assert await place_instance(client, cpus=20) == ("cpu-rich",)


async def test_hosts_without_devices_rank_first_by_other_weighers():
    async with create_fleet(
        build_host_report("small", cpus=8),
        build_host_report("large", cpus=16),
        build_host_report("gpu", 500, cpus=999),
    ) as client:
        ranked = (await client.explain(instances=("x",), resources={"VCPU": 1})).ranked
        assert [entry.host for entry in ranked] == ["large", "small", "gpu"]


async def test_unconstrained_request_avoids_scarce_model():
    async with create_fleet(
        build_host_report("scarce", *[0] * 4, model="T4"), build_host_report("other", *[0] * 8, model="A10")
    ) as client:
        await place_instance(client, {"models": ["T4"]})
        assert (await place_instance(client, {}))[0] == "other"


async def test_small_request_avoids_large_devices():
    async with create_fleet(
        build_host_report("large", 60_000, 0, memory_mb=80_000),
        build_host_report("small", 0, 0, memory_mb=16_000),
    ) as client:
        assert (await place_instance(client, {"memory_mb": 10_000, "exclusive": True}))[0] == "small"


async def test_host_that_fits_multi_device_job_is_fragmented_last():
    async with create_fleet(
        build_host_report("sample", *[0] * 4),
        build_host_report("four", *[0] * 4),
        build_host_report("five", *[0] * 5),
    ) as client:
        await place_instance(client, {"count": 4}, force_hosts=["sample"])
        assert (await place_instance(client, {}))[0] == "five"


async def test_histogram_drops_removed_instances():
    async with create_fleet(
        build_host_report("a", 600, 500), build_host_report("sample", *[400] * 12, cpus=48)
    ) as client:
        assert await place_instance(client, {"memory_mb": 100}, dry_run=True) == ("a", "g1")
        await client.call("report_host", build_host_report("sample", *[500] * 12, cpus=48))
        assert await place_instance(client, {"memory_mb": 100}, dry_run=True) == ("a", "g0")


@pytest.mark.parametrize(
    "entries", [[{"count": 2, "memory_mb": 400}], [{"memory_mb": 300}, {"memory_mb": 450}]]
)
async def test_capacity_is_exact_when_prices_change_during_placement(entries):
    request = {"resources": {"VCPU": 1}, "devices": entries}
    async with create_fleet(
        build_host_report("a", 0, 0, 0), build_host_report("b", 0, 100, 0, 0, 200)
    ) as client:
        names = [next(NAMES) for _ in range((await client.call("capacity", request))["count"])]
        with pytest.raises(steelyard.NoValidHost):
            await client.call("select_destinations", request | {"instances": [*names, "one more"]})
        await client.call("select_destinations", request | {"instances": names})


@pytest.mark.parametrize(
    ("counts", "expected_values", "expected_device_count"),
    [
        ({0.5: 10}, {49: 0, 50: 0.5, 99: 0.5}, 5),
        ({1 / 3: 9}, {33: 1 / 3, 66: 2 / 3}, 3),
        ({0.8: 10, 0.15: 2}, {20: 0, 80: 1}, 10),
        ({0.8: 2, 0.2: 12}, {20: 0.2, 80: 0.8}, 4),
    ],
)
def test_gap_value_equals_devices_saved_by_filling_it(counts, expected_values, expected_device_count):
    packing = pack_fractions(np.array(list(counts)), np.array(list(counts.values()), float))
    assert {gap: packing.value_by_level[gap] for gap in expected_values} == pytest.approx(expected_values)
    assert packing.device_count == pytest.approx(expected_device_count)


def build_learned_table(sizes, instances):
    """Return one host per device size in `sizes`. Each of `instances` is a row, a device id and an entry."""
    table = build_host_table(
        *(
            ([Device(f"g{index}", size, model=f"M{row % 2}") for index in range(2)], {})
            for row, size in enumerate(sizes)
        )
    )
    for row, device_id, entry in instances:
        use = DeviceUse(device_id, entry.memory_mb, entry.cores or 0)
        add_device_usage(table, row, device_id, (1, use.cores, use.memory_mb))
        table.devices.histogram.count_instance(encode_json(Ask(devices=(entry,))), {"VCPU": 2}, [use], 1)
    return table


def generate_instances(rng, host_count):
    return [
        (
            row,
            device_id,
            DeviceEntry(memory_mb=rng.choice([200, 450]), cores=rng.choice([0, 30]), models=models),
        )
        for row in range(host_count)
        for device_id, models in (("g0", ()), ("g0", (f"M{row % 2}",)), ("g1", ()))
        if rng.random() < 0.6
    ]


def test_weights_are_independent_of_instance_load_order():
    rng, sizes = random.Random(1), [1000, 2000, 1000] * 10
    instances, cpus = generate_instances(rng, len(sizes)), {"VCPU": np.full(len(sizes), 8.0)}
    ask, weights = Ask(devices=(DeviceEntry(memory_mb=100),)), []
    for _ in range(2):
        table = build_learned_table(sizes, rng.sample(instances, len(instances)))
        table.free = table.capacity = cpus
        weights.append(DeviceAllocator(table, ask, Devices()).compute_costs(np.arange(len(sizes))))
    assert weights[0] == pytest.approx(weights[1])
    assert len(set(weights[0])) > 3


def test_scalar_price_matches_vectorized_price():
    rng, sizes = random.Random(2), [1000, 2000, 1000] * 10
    device_table = build_learned_table(sizes, generate_instances(rng, len(sizes))).devices
    for _ in range(200):
        size = Amounts(10, 100, rng.choice([1000, 1990, 5000]))
        state = DeviceState(
            rng.choice(["M0", "M1", "new"]),
            size,
            Amounts(*(rng.randint(0, max_amount) for max_amount in size)),
        )
        batch, prices = (
            device_table.states.get_batch(device_table.states.get_or_create_index(state)),
            get_prices(device_table, {}),
        )
        size_class, scarcity = prices.classify_states(batch)
        vectorized_values = prices.compute_values(size_class, batch.size, batch.free) * scarcity
        assert prices.compute_device_value(*state) == pytest.approx(vectorized_values[0])


def test_unusable_gaps_and_devices_without_cpus_are_stranded():
    device_table = build_learned_table([1000, 1000], [(0, "g0", DeviceEntry(memory_mb=800))]).devices
    capacity = {"VCPU": np.array([8.0, 8.0])}
    assert compute_stranded_capacity(device_table, {"VCPU": np.array([6.0, 8.0])}, capacity) == pytest.approx(
        (4, 0.8, 0.2), abs=0.02
    )
    assert compute_stranded_capacity(device_table, {"VCPU": np.array([6.0, 0.0])}, capacity) == pytest.approx(
        (4, 0.8, 2.2), abs=0.02
    )


def generate_workload(shares):
    rng = random.Random(5)
    nodes = [
        Node(f"n{index}", *rng.choice([(96_000, 512_000, 8), (64_000, 256_000, 2)]), "X")
        for index in range(40)
    ]
    pods = [Pod(rng.choice([2, 6, 12]) * 1000, 8_000, 1, rng.choice(shares), ()) for _ in range(200)]
    return nodes, [*pods, *[Pod(12_000, 8_000, 0, 0, ())] * 30, *[Pod(24_000, 8_000, 4, 1000, ())] * 4]


async def test_defrag_allocates_more_than_binpack_as_fleet_fills():
    nodes, pods = generate_workload([250, 400, 600, 700, 1000])
    defrag, binpack = [await fill_cluster(nodes, pods, policy, seed=1) for policy in ("defrag", "binpack")]
    assert defrag[max(defrag)] > binpack[max(binpack)] + 2


async def test_defrag_allocates_no_less_than_binpack_under_churn():
    (nodes, first), (_, second) = generate_workload([250, 700, 1000]), generate_workload([400, 550, 1000])
    defrag, binpack = [
        await simulate_churn(nodes, [first, second], policy, seed=1) for policy in ("defrag", "binpack")
    ]
    assert defrag[0] >= binpack[0]
    assert defrag[1] >= binpack[1]
