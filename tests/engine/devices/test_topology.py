"""How `defrag` uses models and links, and the limits of the device search."""

from itertools import combinations
from random import Random

import numpy as np
import pytest

import steelyard
from steelyard.engine.resources.devices.defrag import CostModel
from steelyard.engine.resources.devices.pricing import get_prices
from steelyard.engine.resources.devices.requirements import DeviceRequirement
from steelyard.engine.state.record_type import encode_json
from steelyard.messages.devices import DeviceEntry
from steelyard.messages.placing import Ask
from tests.engine.devices.tables import build_host_table
from tests.engine.devices.test_fitting import build_allocator, generate_entry, generate_host, iter_assignments
from tests.engine.fleets import InMemoryFleet, build_host


def build_linked_host(name, *linked_sets, strength=100, baseline=0, models="", used=""):
    """Return a host whose devices are the letters of `linked_sets`. `models` has one letter per device."""
    ids = "".join(linked_sets)
    devices = [
        {
            "id": device_id,
            "memory_mb": 1000,
            "model": models[ids.index(device_id)] if models else "X",
            "links": dict.fromkeys(ids, baseline) | dict.fromkeys(linked_set, strength),
        }
        for linked_set in linked_sets
        for device_id in linked_set
    ]
    instances = [
        {"id": name + device_id, "devices": [{"id": device_id, "memory_mb": 1000, "cores": 100}]}
        for device_id in used
    ]
    return build_host(name, 64, devices=devices, instances=instances)


def select_devices(fleet, entry, **params):
    (selection,) = fleet.call_method(
        "select_destinations", instances=["x"], resources={"VCPU": 1}, devices=[entry], dry_run=True, **params
    )["selections"]
    return selection["host"], "".join(use["id"] for use in selection["devices"])


@pytest.mark.parametrize("entry", [{"count": 2}, {"count": 2, "memory_mb": 100}])
@pytest.mark.parametrize("filler_count", [0, 8])
def test_host_with_one_model_then_strongest_links_wins(entry, filler_count):
    fleet = InMemoryFleet(
        build_linked_host("mixed", "ab", strength=900, models="XY"),
        build_linked_host("strong", "abcdefgh", strength=51),
        build_linked_host("weak", "ab", strength=50),
        *(build_linked_host(f"unlinked{index}", "a", "b") for index in range(filler_count)),
    )
    assert select_devices(fleet, entry)[0] == "strong"
    assert select_devices(fleet, entry, ignore_hosts=["strong"])[0] == "weak"


def test_preferred_tag_outweighs_links():
    hosts = build_linked_host("linked", "ab"), build_linked_host("tagged", "a", "b")
    fleet = InMemoryFleet(*hosts, tags=[{"name": "t", "default": "prefer", "members": ["tagged"]}])
    assert select_devices(fleet, {"count": 2})[0] == "tagged"


@pytest.mark.parametrize("baseline", [0, 10])
@pytest.mark.parametrize("entry", [{}, {"memory_mb": 100}])
def test_single_device_comes_from_smallest_linked_set(baseline, entry):
    for used, expected in (("", "ef"), ("abc", "d"), ("aef", "bcd")):
        fleet = InMemoryFleet(build_linked_host("h", "abcd", "ef", "ghij", baseline=baseline, used=used))
        assert select_devices(fleet, entry)[1] in expected


def test_single_device_avoids_host_whose_only_free_set_is_whole():
    fleet = InMemoryFleet(
        build_linked_host("whole", "ab", "cd", used="ab"), build_linked_host("split", "ab", "cd", used="a")
    )
    assert select_devices(fleet, {}) == ("split", "b")


def test_selected_subset_has_best_topology_of_all_that_fit():
    rng, checked_count = Random(1), 0
    for _ in range(1_000):
        (devices, used), entry = generate_host(rng), generate_entry(rng)
        by_id = {device.id: device for device in devices}
        subsets = [
            [by_id[use.id] for use in uses] for ((_, uses),) in iter_assignments(devices, used, [entry])
        ]
        if entry.count > 1 and len(subsets) > 1:
            uses, _ = build_allocator(
                build_host_table((devices, used)), [entry], policy="defrag"
            ).allocate_devices(0)
            assert rank_topology([by_id[use.id] for use in uses]) == max(map(rank_topology, subsets))
            checked_count += 1
    assert checked_count > 50


def rank_topology(devices):
    link_sum = sum(max(a.links.get(b.id, 0), b.links.get(a.id, 0)) for a, b in combinations(devices, 2))
    return len({device.model for device in devices}) == 1, link_sum


def test_scalar_cost_matches_vectorized_cost():
    rng, checked_count = Random(2), 0
    for _ in range(60):
        table = build_host_table(*(generate_host(rng) for _ in range(8)))
        table.free["VCPU"] = np.array([rng.uniform(2, 20) for _ in range(8)])
        table.capacity["VCPU"] = np.full(8, 20.0)
        for _ in range(10):
            table.devices.histogram.count_instance(
                encode_json(Ask(devices=(generate_entry(rng),))), {"VCPU": 4}, (), 1
            )
        entries = [generate_entry(rng) for _ in range(rng.choice([0, 1, 1, 2]))]
        model = CostModel(table, [DeviceRequirement.from_entry(entry) for entry in entries], {"VCPU": 2})
        prices = get_prices(table.devices, table.capacity)
        costs = model.compute_costs(prices, np.arange(8))
        assert np.isfinite(costs).all()
        for row in np.flatnonzero(build_allocator(table, entries).check_fit(np.arange(8))):
            assert model.compute_costs(prices, np.array([row])).item() == pytest.approx(costs[row], abs=1e-6)
            checked_count += 1
    assert checked_count > 200


def test_exhausted_search_is_not_a_refusal():
    rng = Random(0)
    sizes = [rng.randrange(260_000, 400_000) for _ in range(16)]
    devices = [{"id": f"g{index}", "memory_mb": sum(sizes) // 5 + index} for index in range(5)]
    fleet = InMemoryFleet(build_host("hard", devices=devices))
    request = {"resources": {"VCPU": 1}, "devices": [DeviceEntry(memory_mb=size) for size in sizes]}
    (rejection,) = fleet.call_method("explain", instances=["x"], **request)["rejections"]
    assert rejection["name"] == "search_limit"
    with pytest.raises(steelyard.InvalidRequest):
        fleet.place_instances("x", **request)
    fleet.call_method(
        "report_host", **build_host("easy", devices=[{"id": "g", "memory_mb": 10**7, "slots": 16}])
    )
    assert fleet.place_instances("x", **request) == ["easy"]
