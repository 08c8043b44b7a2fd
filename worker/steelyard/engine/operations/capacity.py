"""`capacity`: the size of the largest request that would succeed."""

from bisect import bisect_left
from functools import cache
from typing import Any, Final

from msgspec.structs import asdict, replace

from steelyard.engine.operations.consistency import find_scope_change
from steelyard.engine.operations.select_destinations import PlacementAttempt
from steelyard.engine.resources.pools import PoolAllocator
from steelyard.engine.scheduling import capacity, constraints
from steelyard.engine.scheduling.bottlenecks import find_bottlenecks
from steelyard.engine.scheduling.first_choice import FIRST_CHOICE
from steelyard.engine.scheduling.rejections import collect_rejections, list_undetermined
from steelyard.engine.scheduling.request_cache import RequestCache
from steelyard.engine.state.transaction import Transaction
from steelyard.messages import limits
from steelyard.messages.errors import InvalidRequest, NoValidHost
from steelyard.messages.placing import Capacity, Count, SelectDestinations

_MAX_SIMULATED_INSTANCES: Final = 2_000


def compute_capacity(request_cache: RequestCache, transaction: Transaction, request: Capacity) -> Count:
    if find_scope_change(request_cache.fleet, request):
        return Count(0, "group")
    if request_cache.compiled_config.reads_instance_count:
        return _count_by_size(request_cache, request)
    result = _count_instances(request_cache, request, 1)
    has_pools = request_cache.compile_request(request, 1).pipeline.context.get_allocator(PoolAllocator)
    if result.is_lower_bound and has_pools and 0 < result.count < _MAX_SIMULATED_INSTANCES:
        return _simulate_placements(request_cache, transaction, request, result)
    return result


def _simulate_placements(
    request_cache: RequestCache, transaction: Transaction, request: Capacity, lower_bound: Count
) -> Count:
    """Place instances until one fails, and roll back. With overlapping pools the count depends on the order.

    Ties are broken as in the last attempt of `select_destinations`, so a request of that size succeeds.
    """
    names = tuple(f"\0{index}" for index in range(_MAX_SIMULATED_INSTANCES))
    fields: dict[str, Any] = asdict(request) | {"instances": names}
    attempt = PlacementAttempt(request_cache, transaction, SelectDestinations(**fields))
    attempt.checks_quota_first = False
    attempt.rng = FIRST_CHOICE
    try:
        attempt.place_instances()
    except NoValidHost as error:
        count = names.index(error.data["instance"])
        # An affinity request fails at its first instance if no scope holds all of them.
        if count >= lower_bound.count:
            is_affinity = request.group is not None and request.group.policy == "affinity"
            return replace(lower_bound, count=count, is_lower_bound=is_affinity)
    except InvalidRequest:
        # The simulation reached a limit on time, size or search steps.
        pass
    finally:
        transaction.roll_back()
    return replace(lower_bound, count=max(len(attempt.events), lower_bound.count))


def _count_by_size(request_cache: RequestCache, request: Capacity) -> Count:
    """For conditions that read `request.count`: search downward through ranges of sizes with equal counts."""
    count_for_size = cache(lambda size: _count_instances(request_cache, request, size))
    size = limits.INSTANCES_PER_REQUEST
    while size:
        request_cache.fleet.deadline.check_expiry()
        result = count_for_size(size)
        if result.count >= size:
            return result if size == limits.INSTANCES_PER_REQUEST else Count(size, "tags")
        min_size = 1 + bisect_left(
            range(1, size), True, key=lambda other_size: count_for_size(other_size).count == result.count
        )
        if result.count >= min_size and count_for_size(result.count).count >= result.count:
            return result
        size = max(result.count, min_size - 1)
    return Count(0, count_for_size(1).limited_by)


def _count_instances(request_cache: RequestCache, request: Capacity, request_size: int) -> Count:
    compiled_request = request_cache.compile_request(request, request_size)
    host_constraints = constraints.add_group_constraints(
        request_cache,
        compiled_request,
        constraints.build_named_host_constraints(request_cache.fleet.hosts, request),
        (),
    )
    pipeline, members = compiled_request.pipeline, host_constraints.members
    rows = pipeline.filter_hosts(host_constraints)
    may_be_undetermined = len(pipeline.context.allocators) > 1
    rejections = (
        collect_rejections(pipeline, host_constraints) if may_be_undetermined or not len(rows) else []
    )
    is_undetermined = bool(list_undetermined(rejections))
    fit_counts = capacity.count_fits(pipeline.context, rows)
    if not len(rows):
        bottlenecks = find_bottlenecks(pipeline, host_constraints, fit_counts)
        limited_by = next(iter(bottlenecks), rejections[0].kind if rejections else None)
        return Count(0, limited_by, is_undetermined, bottlenecks)
    if members is not None and members.is_scope_undecided:
        totals = list(capacity.count_fits_by_scope(pipeline.context, fit_counts, members).values())
    else:
        totals = [capacity.count_total_fits(pipeline.context, fit_counts, members)]
    count, _, limited_by = max(totals, key=lambda total: total.min_count)
    is_lower_bound = is_undetermined or any(total.max_count > count for total in totals)
    if limited_by == fit_counts.limited_by:
        bottlenecks = find_bottlenecks(pipeline, host_constraints, fit_counts)
        return Count(count, next(iter(bottlenecks), limited_by), is_lower_bound, bottlenecks)
    # A limit that hosts share is reached first. For pools it is named by its class, if that is unambiguous.
    pool_classes = {name for entry in request.pools or () for name in entry.resources}
    pool_classes |= pipeline.context.resources.keys() & request_cache.fleet.pools.served_classes
    is_one_pool_class = limited_by == "pools" and len(pool_classes) == 1
    return Count(
        count, limited_by, is_lower_bound, [*pool_classes] if is_one_pool_class else [str(limited_by)]
    )
