"""Device fitting, assignment and counting, compared with a brute-force reference."""

import random
from fractions import Fraction
from itertools import combinations

import numpy as np
import pytest

from steelyard.engine.resources.devices import DeviceAllocator
from steelyard.messages.config import Devices
from steelyard.messages.devices import DeviceEntry
from steelyard.messages.placing import Ask
from steelyard.messages.reports import Device, DeviceUse
from tests.engine.devices.tables import add_device_usage, build_host_table

COUNTERS = ("slots", "cores", "memory_mb")
ZERO_USAGE = (0, 0, 0)


def build_allocator(host_table, entries, init=(), policy="binpack"):
    return DeviceAllocator(host_table, Ask(devices=tuple(entries), init_devices=tuple(init)), Devices(policy))


def count_fits(allocator, max_count):
    bounds = allocator.count_fits(np.arange(1), np.array([max_count]))
    assert bounds.is_exact
    return bounds.counts_by_limit["devices"].item()


def compute_device_use(entry, device, used):
    """Return what `entry` takes on `device`, or None."""
    slots, cores, memory = used
    usable = device.memory_mb - device.used_memory_mb
    percent = None if entry.memory_mb else entry.memory_percent or 100
    required_memory = entry.memory_mb or int(usable * Fraction(str(percent)) / 100)
    required_cores = entry.cores if entry.cores is not None else 100 * (percent == 100)
    is_exclusive = entry.exclusive or required_cores == 100
    required_cores = device.cores if is_exclusive else required_cores
    violations = (
        not device.healthy,
        entry.models and device.model not in entry.models,
        device.id in entry.exclude_ids,
        is_exclusive and slots,
        slots >= device.slots or cores >= device.cores or memory >= usable,
        cores + required_cores > device.cores or memory + required_memory > usable,
    )
    return None if any(violations) else DeviceUse(device.id, required_memory, required_cores)


def add_uses(used, uses):
    used = dict(used)
    for use in uses:
        slots, cores, memory = used.get(use.id, ZERO_USAGE)
        used[use.id] = (slots + 1, cores + use.cores, memory + use.memory_mb)
    return used


def iter_assignments(devices, used, entries):
    """Yield every assignment of `entries`, in the order that `binpack` prefers."""
    if not entries:
        yield []
        return
    entry, ranked = entries[0], []
    for subset in combinations(devices, entry.count):
        uses = [compute_device_use(entry, device, used.get(device.id, ZERO_USAGE)) for device in subset]
        if all(uses) and not (entry.same_numa and len({device.numa for device in subset}) > 1):
            used_after = add_uses(used, uses)
            links = sum(max(a.links.get(b.id, 0), b.links.get(a.id, 0)) for a, b in combinations(subset, 2))
            ranked.append(
                (
                    (links, sum(score_device(device, used_after[device.id]) for device in subset)),
                    uses,
                    used_after,
                )
            )
    for rank, uses, used_after in sorted(ranked, key=lambda assignment: assignment[0], reverse=True):
        for rest in iter_assignments(devices, used_after, entries[1:]):
            yield [(rank, uses), *rest]


def score_device(device, used):
    slots, cores, memory = used
    memory += device.used_memory_mb
    return Fraction(slots, device.slots) + Fraction(cores, device.cores) + Fraction(memory, device.memory_mb)


def flatten_assignment(assignment):
    return tuple(use for _, uses in assignment for use in uses)


def generate_host(rng):
    count, has_links = rng.randint(1, 5), rng.random() < 0.4
    devices = [
        Device(
            id=f"g{index}",
            model=rng.choice(["A", "A", "B"]),
            memory_mb=rng.choice([1000, 1000, 2000]),
            used_memory_mb=rng.choice([0, 0, 0, 100]),
            cores=rng.choice([100, 100, 100, 50, 200]),
            slots=rng.choice([2, 3, 10]),
            healthy=rng.random() < 0.95,
            numa=rng.randint(0, 1),
            links={f"g{rng.randrange(count)}": rng.choice([10, 50])} if has_links else {},
        )
        for index in range(count)
    ]
    used_ids = [device.id for device in devices if rng.random() < 0.5]
    return devices, {
        device_id: (1, rng.choice([0, 25, 50]), rng.choice([100, 400, 500])) for device_id in used_ids
    }


def generate_entry(rng):
    memory = rng.choice([{"memory_mb": 100 * rng.randint(1, 8)}] * 5 + [{"memory_percent": 32.3}, {}])
    return DeviceEntry(
        **memory,
        count=rng.choice([1, 1, 1, 2, 2, 3]),
        cores=rng.choice([None, None, 0, 25, 25, 50, 50, 100]),
        exclusive=rng.random() < 0.05,
        same_numa=rng.random() < 0.2,
        models=rng.choice([(), (), (), ("A",)]),
        exclude_ids=rng.choice([(), (), (), (), ("g0",)]),
    )


@pytest.mark.parametrize("policy", ["binpack", "spread", "defrag"])
def test_host_fits_if_and_only_if_assignment_exists(policy):
    rng, fit_results = random.Random(policy), []
    for _ in range(150):
        hosts = [generate_host(rng) for _ in range(8)]
        entries = [generate_entry(rng) for _ in range(rng.randint(1, 4))]
        allocator = build_allocator(build_host_table(*hosts), entries, policy=policy)
        for row, fits in enumerate(allocator.check_fit(np.arange(len(hosts)))):
            feasible_assignments = [
                flatten_assignment(assignment) for assignment in iter_assignments(*hosts[row], entries)
            ]
            assert fits == bool(feasible_assignments), (hosts[row], entries)
            assert not fits or allocator.allocate_devices(row)[0] in feasible_assignments
            fit_results.append(fits)
    assert 0.2 < np.mean(fit_results) < 0.8


def test_binpack_selects_best_feasible_devices_for_each_entry():
    rng, checked_count = random.Random(1), 0
    for _ in range(1_000):
        (devices, used), entries = generate_host(rng), [generate_entry(rng) for _ in range(rng.randint(1, 3))]
        feasible_assignments = list(iter_assignments(devices, used, entries))
        if feasible_assignments:
            uses = build_allocator(build_host_table((devices, used)), entries).allocate_devices(0)[0]
            selected = next(
                assignment for assignment in feasible_assignments if flatten_assignment(assignment) == uses
            )
            for index, (rank, _) in enumerate(selected):
                assert rank == max(
                    assignment[index][0]
                    for assignment in feasible_assignments
                    if assignment[:index] == selected[:index]
                )
            checked_count += 1
    assert checked_count > 200


def test_headroom_is_max_increase_that_keeps_assignment_valid():
    rng, checked_count = random.Random(2), 0
    for _ in range(400):
        (devices, used), entries = generate_host(rng), [generate_entry(rng) for _ in range(rng.randint(1, 3))]
        allocator = build_allocator(build_host_table((devices, used)), entries)
        if not allocator.check_fit(np.arange(1))[0]:
            continue
        uses, headroom = allocator.allocate_devices(0)
        assert set(headroom) == {f"{use.id}#{counter}" for use in uses for counter in COUNTERS}
        for name, max_increase in headroom.items():
            device_id, counter = name.split("#")
            for increase in (max_increase, max_increase + 1):
                amounts = list(used.get(device_id, ZERO_USAGE))
                amounts[COUNTERS.index(counter)] += increase
                is_feasible = any(
                    flatten_assignment(assignment) == uses
                    for assignment in iter_assignments(devices, used | {device_id: amounts}, entries)
                )
                assert is_feasible == (increase == max_increase)
            checked_count += 1
    assert checked_count > 300


@pytest.mark.parametrize("policy", ["binpack", "spread", "defrag"])
def test_fit_count_matches_sequential_placement(policy):
    rng = random.Random(3)
    for _ in range(150):
        (devices, used), entries = generate_host(rng), [generate_entry(rng) for _ in range(rng.randint(1, 2))]
        init = [generate_entry(rng) for _ in range(rng.choice([0, 0, 1]))]
        host_table = build_host_table((devices, used))
        allocator = build_allocator(host_table, entries, init, policy)
        if not allocator.check_fit(np.arange(1))[0]:
            continue
        fit_count, placed_count = count_fits(allocator, 100), 0
        assert count_fits(allocator, 1) == min(fit_count, 1)
        while allocator.check_fit(np.arange(1))[0]:
            for use in allocator.allocate_devices(0)[0]:
                add_device_usage(host_table, 0, use.id, (1, use.cores, use.memory_mb))
            placed_count += 1
        assert fit_count == placed_count


def build_idle_host(count, **fields):
    return [Device(id=f"g{index}", **{"memory_mb": 1000} | fields) for index in range(count)], {}


def test_a_perfect_packing_of_sixteen_entries_is_found():
    rng = random.Random(4)
    for _ in range(20):
        sizes = []
        for _ in range(4):
            cuts = [0, *sorted(rng.sample(range(50, 1000, 50), 3)), 1000]
            sizes += np.diff(cuts).tolist()
        rng.shuffle(sizes)
        allocator = build_allocator(
            build_host_table(build_idle_host(4)),
            [DeviceEntry(memory_mb=size) for size in sizes],
            policy="spread",
        )
        assert allocator.check_fit(np.arange(1))[0]
        assert [amounts[2] for amounts in add_uses({}, allocator.allocate_devices(0)[0]).values()] == [
            1000
        ] * 4


def test_search_terminates_for_largest_request():
    devices = [Device(id=f"g{n}", memory_mb=1000 + n, slots=16, links={f"g{n ^ 1}": n}) for n in range(64)]
    host_table = build_host_table((devices, {}))
    feasible_allocator = build_allocator(
        host_table, [DeviceEntry(count=32, memory_mb=100 + n) for n in range(16)]
    )
    assert feasible_allocator.check_fit(np.arange(1))[0]
    assert len(feasible_allocator.allocate_devices(0)[0]) == 16 * 32
    # No device holds three shares, and there are more than two shares per device.
    infeasible_allocator = build_allocator(
        host_table, [DeviceEntry(count=9, memory_mb=360 + n) for n in range(16)]
    )
    assert not infeasible_allocator.check_fit(np.arange(1))[0]


def test_greedy_search_finds_best_linked_subset():
    linked_ids = [f"g{index}" for index in range(3, 64, 8)]
    devices = [
        Device(
            id=name, memory_mb=1, links=dict.fromkeys(linked_ids, 100) if name in linked_ids else {"g0": 10}
        )
        for name in (f"g{index}" for index in range(64))
    ]
    uses, _ = build_allocator(build_host_table((devices, {})), [DeviceEntry(count=8)]).allocate_devices(0)
    assert [use.id for use in uses] == linked_ids


def test_init_entries_prefer_already_allocated_devices():
    host_table, main = build_host_table(build_idle_host(2)), [DeviceEntry(memory_mb=100, ids=("g1",))]
    assert build_allocator(host_table, main, [DeviceEntry()]).allocate_devices(0)[0] == (
        DeviceUse("g1", 1000, 100),
    )
    uses, headroom = build_allocator(
        host_table, main, [DeviceEntry(count=2, memory_mb=300)] * 2
    ).allocate_devices(0)
    assert uses == (DeviceUse("g1", 300, 0), DeviceUse("g0", 300, 0))
    assert headroom["g0#memory_mb"] == headroom["g1#memory_mb"] == 700


@pytest.mark.parametrize(
    ("name", "matches"),
    [
        ("a100", True),
        ("A100 SXM4", True),
        ("A100-sxm4", True),
        ("A10", False),
        ("A100 40GB", False),
        ("-", False),
    ],
)
def test_models_match_whole_words(name, matches):
    host_table = build_host_table(build_idle_host(1, model="NVIDIA A100-SXM4-40GB"))
    assert build_allocator(host_table, [DeviceEntry(models=(name,))]).check_fit(np.arange(1))[0] == matches
    assert (
        build_allocator(host_table, [DeviceEntry(exclude_models=(name,))]).check_fit(np.arange(1))[0]
        != matches
    )


def test_device_with_all_memory_used_externally_fits_nothing():
    host_table = build_host_table(build_idle_host(1, used_memory_mb=1000), build_idle_host(1, memory_mb=0))
    assert build_allocator(host_table, [DeviceEntry()]).check_fit(np.arange(2)).tolist() == [False, True]


def test_unused_device_states_are_compacted():
    host_table = build_host_table(build_idle_host(2, memory_mb=5_000), build_idle_host(1, memory_mb=5_000))
    allocator = build_allocator(host_table, [DeviceEntry(count=2, memory_mb=2_500)])
    for used in range(1, 4_000):
        add_device_usage(host_table, 0, "g1", (0, 0, 1))
        assert allocator.check_fit(np.arange(2)).tolist() == [used <= 2_500, False]
    assert len(host_table.devices.states) < 1_100


def test_rejection_reason_describes_requirements():
    allocator = build_allocator(
        build_host_table(), [DeviceEntry(count=2, memory_mb=4096, models=("A100",))], [DeviceEntry()]
    )
    assert allocator.reason == (
        "have no device with room (2 x 4,096 MB of A100; init 1 x 100% of the memory unshared)"
    )


def test_count_beyond_simulation_budget_is_a_placeable_lower_bound():
    hosts = [build_idle_host(16, used_memory_mb=index) for index in range(500)]
    allocator = build_allocator(build_host_table(*hosts), [DeviceEntry(count=7, memory_mb=10)])
    bounds = allocator.count_fits(np.arange(500), np.full(500, 100))
    assert not bounds.is_exact
    # Binpack fills 14 devices and strands 2. In the worst order 6 are stranded.
    assert bounds.counts_by_limit["devices"][[0, -1]].tolist() == [20, 15]
