"""An allocator that has followed a host's changes answers as a new one does."""

import random

import numpy as np
import pytest

from steelyard.engine.resources.devices import DeviceAllocator
from steelyard.messages.config import Devices
from steelyard.messages.devices import DeviceEntry
from steelyard.messages.placing import Ask
from steelyard.messages.reports import Device
from tests.engine.devices.tables import add_device_usage, build_host_table

HOST_COUNT = 5


def generate_devices(rng):
    return [
        Device(
            f"g{index}",
            rng.choice((900, 1000)),
            links={f"g{other}": rng.choice((1, 9)) for other in range(index)},
        )
        for index in range(rng.choice((3, 4)))
    ]


@pytest.mark.parametrize("policy", ["defrag", "binpack"])
@pytest.mark.parametrize(
    "entry", [DeviceEntry(memory_mb=300), DeviceEntry(count=2, memory_mb=400, cores=30), DeviceEntry(count=2)]
)
def test_cached_results_equal_new_results(entry, policy):
    rng, ask, config = random.Random(1), Ask(devices=(entry,)), Devices(policy=policy)
    table = build_host_table(*((generate_devices(rng), {}) for _ in range(HOST_COUNT)))
    allocator, placements, row, verdicts = DeviceAllocator(table, ask, config), [], 0, set()
    _, fit_filter = allocator.build_filters()
    for _ in range(150):
        row = row if rng.random() < 0.7 else rng.randrange(HOST_COUNT)
        if rng.random() < 0.1:
            table.devices.update_devices(row, generate_devices(rng), rng.choice(([], ["g0"])))
            table.journal.mark_dirty(row)
        if placements and rng.random() < 0.3:
            old_row, uses = placements.pop(rng.randrange(len(placements)))
            for use in uses:
                add_device_usage(table, old_row, use.id, (-1, -use.cores, -use.memory_mb))
        new_allocator, rows = DeviceAllocator(table, ask, config), np.array([row])
        fits = fit_filter.passes(rows).item()
        verdicts.add(fits)
        if fits:
            assert allocator.compute_costs(rows) == new_allocator.compute_costs(rows)
            assert allocator.allocate_devices(row) == new_allocator.allocate_devices(row)
        # With all hosts, the new allocator reads the arrays instead of the records.
        assert fits == new_allocator.check_fit(np.arange(HOST_COUNT))[row]
        if fits:
            placements.append((row, allocator.allocate_devices(row)[0]))
            for use in placements[-1][1]:
                add_device_usage(table, row, use.id, (1, use.cores, use.memory_mb))
    assert verdicts == {False, True}
