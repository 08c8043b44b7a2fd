"""Counts the instances that fit under limits that several hosts share, such as pools and racks."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from steelyard.engine.rules.context import SharedLimit


class HostClass(NamedTuple):
    """Hosts that are subject to the same `limits`, and how many instances fit on them otherwise."""

    max_count: int
    limits: frozenset[SharedLimit]


def count_shared_fits(host_classes: Iterable[HostClass]) -> tuple[int, int]:
    """Return how many instances fit at least, in any order of placement, and how many fit at most."""
    host_classes = list(host_classes)
    demand_by_counter: Counter[Hashable] = Counter()
    limits_by_counter: defaultdict[Hashable, set[SharedLimit]] = defaultdict(set)
    for max_count, limits in host_classes:
        for counter in _collect_counters(limits):
            demand_by_counter[counter] += max_count
        for limit in limits:
            for counter in limit.counters:
                limits_by_counter[counter].add(limit)
    all_limits = {limit for _, limits in host_classes for limit in limits}
    # The other limits hold even if every host that uses their counters is filled.
    binding_limits = {
        limit
        for limit in all_limits
        if limit.min_count < sum(demand_by_counter[counter] for counter in limit.counters)
    }
    # By the limits that can stop a host, and by the counters of other hosts' limits that it consumes.
    contested_counters = _collect_counters(binding_limits)
    counts: Counter[tuple[frozenset[SharedLimit], frozenset[Hashable]]] = Counter()
    for max_count, limits in host_classes:
        counts[limits & binding_limits, _collect_counters(limits) & contested_counters] += max_count
    are_limits_independent = all(
        limit.min_count == limit.max_count
        and all(len(limits_by_counter[counter]) == 1 for counter in limit.counters)
        for limit in binding_limits
    )
    binding_classes = [HostClass(count, limits) for (limits, _), count in counts.items()]
    if are_limits_independent and _has_nested_limits(binding_classes):
        count = _fill_in_order(binding_classes)
        return count, count
    upper_bound = sum(
        min([count, *(limit.max_count for limit in limits)]) for count, limits in binding_classes
    )
    return _compute_lower_bound(binding_classes, [counters for _, counters in counts]), upper_bound


def _collect_counters(limits: Iterable[SharedLimit]) -> frozenset[Hashable]:
    return frozenset(counter for limit in limits for counter in limit.counters)


def _has_nested_limits(host_classes: list[HostClass]) -> bool:
    """Return whether any two limits cover disjoint hosts, or one covers all hosts of the other.

    The limits then form a laminar matroid, in which every order of placement fits the same number.
    """
    members_by_limit: defaultdict[SharedLimit, list[int]] = defaultdict(list)
    for index, (_, limits) in enumerate(host_classes):
        for limit in limits:
            members_by_limit[limit].append(index)
    enclosing_limits: dict[int, SharedLimit] = {}
    for limit, members in sorted(members_by_limit.items(), key=lambda item: -len(item[1])):
        if len({enclosing_limits.get(index) for index in members}) > 1:
            return False
        enclosing_limits.update(dict.fromkeys(members, limit))
    return True


def _fill_in_order(host_classes: list[HostClass]) -> int:
    used_counts: Counter[SharedLimit] = Counter()
    total_count = 0
    for max_count, limits in host_classes:
        count = min([max_count, *(limit.min_count - used_counts[limit] for limit in limits)])
        used_counts.update(dict.fromkeys(limits, count))
        total_count += count
    return total_count


def _compute_lower_bound(host_classes: list[HostClass], used_counters: list[frozenset[Hashable]]) -> int:
    """When nothing more fits, a class is full, or the classes that share one of its limits have used that up.

    So each class proves a number of instances on itself and those competitors. Sum these numbers, the largest
    first, over classes that have no competitor in common.
    """
    users_by_counter: defaultdict[Hashable, list[int]] = defaultdict(list)
    for index, counters in enumerate(used_counters):
        for counter in counters:
            users_by_counter[counter].append(index)
    proven_counts = [min([count, *(limit.min_count for limit in limits)]) for count, limits in host_classes]
    total_count, counted_indices, counted_counters = 0, set[int](), set[Hashable]()
    for index in sorted(range(len(host_classes)), key=proven_counts.__getitem__, reverse=True):
        counters = _collect_counters(host_classes[index].limits)
        if index not in counted_indices and counted_counters.isdisjoint(counters):
            total_count += proven_counts[index]
            for competitor in {index}.union(*(users_by_counter[counter] for counter in counters)):
                counted_indices.add(competitor)
                counted_counters |= used_counters[competitor]
    return total_count
