"""The work and memory of large calls and configs grow no faster than their size."""

import tracemalloc
from collections import Counter

import pytest

from steelyard.engine.rules.groups import GroupMembers
from steelyard.engine.scheduling import capacity, request_cache
from steelyard.messages.placing import Ask
from tests.engine.fleets import InMemoryFleet, build_host

CPU = {"resources": {"VCPU": 1}}


@pytest.mark.parametrize(
    ("group", "expected_per_rack"),
    [
        ({"policy": "anti-affinity"}, 3),
        ({"policy": "anti-affinity", "scope": "rack", "max_members": 3}, 3),
        ({"policy": "soft-anti-affinity", "scope": "rack"}, 3),
    ],
)
def test_large_group_is_counted_incrementally(monkeypatch, group, expected_per_rack):
    updated_rows, update_columns = [], GroupMembers._update_columns
    monkeypatch.setattr(
        GroupMembers,
        "_update_columns",
        lambda self, columns, rows: updated_rows.extend(rows) or update_columns(self, columns, rows),
    )
    fleet = InMemoryFleet(
        *(build_host(f"{index // 3}-{index}", rack=str(index // 3)) for index in range(300))
    )
    hosts = fleet.place_instances(*map(str, range(300)), group={"name": "g", **group}, **CPU)
    assert set(Counter(host.partition("-")[0] for host in hosts).values()) == {expected_per_rack}
    assert len(updated_rows) < 3 * 300


def test_request_memory_is_independent_of_default_tag_count():
    names = [str(index) for index in range(500)]
    fleet = InMemoryFleet(
        build_host("a", 1_000),
        tags=[
            {"name": name, "default": "exclude", "members": ["a" if name == "0" else "b"]} for name in names
        ],
        policies=[
            {"name": name, "tag": name, "strategy": "prefer", "when": f"request.project == '{name}'"}
            for name in names
        ],
    )
    assert fleet.place_instances("first", project="0", **CPU) == ["a"]
    engine = fleet.service.engine
    tracemalloc.start()
    try:
        for name in names[1:101]:
            engine.request_cache.compile_request(request_cache.Ask(project=name, **CPU), 1)
        allocated_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert allocated_bytes < 100 * 20_000
    assert allocated_bytes < engine.request_cache.cached_bytes < 3 * allocated_bytes


def test_request_cache_is_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(request_cache, "MAX_CACHE_BYTES", 1_000_000)
    fleet, sizes = InMemoryFleet(build_host("a", 1_000)), []
    for index in range(100):
        labels = {"padding": "x" * 4_000, "index": str(index)}
        assert fleet.place_instances(str(index), labels=labels, **CPU) == ["a"]
        sizes.append(fleet.service.engine.request_cache.cached_bytes)
    assert max(sizes) < 1_100_000
    assert sizes != sorted(sizes)


def test_capacity_is_a_lower_bound_once_tag_conditions_exceed_their_budget(monkeypatch):
    tags = [{"name": "busy", "default": "exclude", "when": "host.io_ops >= 700"}]
    fleet = InMemoryFleet(*(build_host(f"h{index}", 1_000) for index in range(200)), tags=tags)
    result = fleet.call_method("capacity", **CPU)
    assert (result["count"], result["is_lower_bound"]) == (200 * 700, False)
    monkeypatch.setattr(capacity, "_MAX_PROJECTION_COST", 1)
    result = fleet.call_method("capacity", **CPU)
    assert 200 < result["count"] < 200 * 700
    assert result["is_lower_bound"]


def test_pipeline_is_cached_at_its_second_use():
    request_cache = InMemoryFleet(build_host("a", 1_000)).service.engine.request_cache

    def get_pipeline(vcpus):
        return request_cache.compile_request(Ask(resources={"VCPU": vcpus}), 1).pipeline

    first = get_pipeline(1)
    assert get_pipeline(1) is first
    unique = get_pipeline(2)
    get_pipeline(3)
    second_use = get_pipeline(2)
    assert second_use is not unique
    get_pipeline(4)
    assert (get_pipeline(1), get_pipeline(2)) == (first, second_use)
