"""A request is rejected for its pools only if no assignment exists."""

import itertools
from collections import Counter
from random import Random

import pytest

from steelyard import InvalidRequest, NoValidHost
from steelyard.engine.resources import pools
from tests.engine.fleets import InMemoryFleet, build_host, build_pool


def select_pools(fleet, sizes):
    entries = [{"kind": "storage", "resources": {"DISK_GB": size}} for size in sizes]
    response = fleet.call_method(
        "select_destinations", instances=["vm"], resources={"VCPU": 1}, pools=entries, dry_run=True
    )
    return [use["name"] for use in response["selections"][0]["pools"]]


def build_fleet(capacities, unrelated_pool_count=0):
    storage_pools = [build_pool(f"p{index}", size, "h") for index, size in enumerate(capacities)]
    unrelated_pools = [
        build_pool(f"other{index}", 9, f"other{index}") for index in range(unrelated_pool_count)
    ]
    return InMemoryFleet(build_host("h"), pools=storage_pools + unrelated_pools)


@pytest.mark.parametrize(("unrelated_pool_count", "small_count"), [(0, 8), (0, 31), (1_000, 3)])
def test_small_entries_leave_the_only_pool_that_fits_a_later_entry(unrelated_pool_count, small_count):
    fleet = build_fleet([1_000, 500, 500, 500], unrelated_pool_count)
    names = select_pools(fleet, [10] * small_count + [1_000])
    assert names == [f"p{1 + index % 3}" for index in range(small_count)] + ["p0"]


def test_search_agrees_with_exhaustive_enumeration():
    random, outcomes = Random(1), Counter()
    for _ in range(150):
        capacities = [random.randint(5, 20) for _ in range(3)]
        sizes = [random.randint(2, 11) for _ in range(random.randint(3, 6))]

        def is_feasible(indices, capacities=capacities, sizes=sizes):
            usage = Counter()
            for index, size in zip(indices, sizes, strict=True):
                usage[index] += size
            return all(amount <= capacities[index] for index, amount in usage.items())

        has_assignment = any(map(is_feasible, itertools.product(range(3), repeat=len(sizes))))
        outcomes[has_assignment] += 1
        if has_assignment:
            assert is_feasible([int(name[1:]) for name in select_pools(build_fleet(capacities), sizes)])
        else:
            with pytest.raises(NoValidHost):
                select_pools(build_fleet(capacities), sizes)
    assert min(outcomes.values()) > 30


def test_identical_entries_are_proved_infeasible_within_the_step_limit():
    with pytest.raises(NoValidHost, match="do not fit together"):
        select_pools(build_fleet([39] * 10), [10] * 31)


def test_exhausted_search_is_not_reported_as_no_valid_host(monkeypatch):
    monkeypatch.setattr(pools, "_MAX_SEARCH_STEPS", 1)
    monkeypatch.setattr(pools, "_MIN_SEARCH_STEPS", 1)
    fleet = build_fleet([1_000, 500])
    with pytest.raises(InvalidRequest, match="step limit of the pool search"):
        select_pools(fleet, [10, 1_000])
    entries = [{"kind": "storage", "resources": {"DISK_GB": size}} for size in (10, 1_000)]
    result = fleet.call_method("capacity", resources={"VCPU": 1}, pools=entries)
    assert (result["count"], result["is_lower_bound"]) == (0, True)
