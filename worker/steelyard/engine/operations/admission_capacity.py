"""`capacity` under quotas, reservations, preemption and plug-in filters."""

from functools import cache
from typing import Any

from msgspec.structs import asdict

from steelyard.engine.operations.capacity import compute_capacity
from steelyard.engine.operations.quotas import count_quota_fits, is_quota_host_dependent
from steelyard.engine.operations.select_destinations import PlacementAttempt
from steelyard.engine.scheduling.request_cache import RequestCache
from steelyard.engine.state.deadline import DeadlineExceededError
from steelyard.engine.state.transaction import Transaction
from steelyard.messages import limits
from steelyard.messages.errors import Conflict, NoValidHost, QuotaExceeded, Unavailable
from steelyard.messages.placing import Capacity, Count, SelectDestinations


def compute_admitted_capacity(
    request_cache: RequestCache, transaction: Transaction, request: Capacity
) -> Count:
    fleet = transaction.fleet
    if request.reservation or request.preempt or is_quota_host_dependent(fleet, request):
        return _simulate_admissions(request_cache, transaction, request)
    quota_fit = count_quota_fits(fleet, request)
    try:
        result = compute_capacity(request_cache, transaction, request)
    except QuotaExceeded:
        # Its trial placements reached the quota.
        assert quota_fit is not None
        return _build_quota_count(*quota_fit)
    if result.count > 1 and request_cache.compile_request(request, 1).pipeline.context.plugin_free_classes:
        # A plug-in filter that reads free amounts may reject a host after any placement.
        return _simulate_admissions(request_cache, transaction, request)
    return result if quota_fit is None or result.count < quota_fit[0] else _build_quota_count(*quota_fit)


def _simulate_admissions(request_cache: RequestCache, transaction: Transaction, request: Capacity) -> Count:
    """Place instances until one fails, and roll back."""
    ask_bytes = len(request_cache.compile_request(request, 1).encoded_ask)
    max_count = min(limits.INSTANCES_PER_REQUEST, limits.ASK_BYTES_PER_REQUEST // ask_bytes)
    fields: dict[str, Any] = asdict(request) | {"instances": _build_trial_ids()[:max_count]}
    attempt = PlacementAttempt(request_cache, transaction, SelectDestinations(**fields), is_simulation=True)
    best = Count(0)
    while True:
        try:
            return Count(len(attempt.place_instances()), "instances")
        except QuotaExceeded as error:
            return _build_quota_count(attempt.placed_count, error.data["resource"])
        except Conflict:
            # A member of its affinity group is moving to another scope.
            return Count(0, "group")
        except (NoValidHost, Unavailable) as error:
            if attempt.placed_count >= best.count:
                best = Count(attempt.placed_count, error.data.get("cause"))
        except DeadlineExceededError:
            if not transaction.fleet.deadline.is_final:
                raise
            return Count(max(attempt.placed_count, best.count), None, True)
        finally:
            transaction.roll_back()
        if not attempt.prepare_retry():
            return best


@cache
def _build_trial_ids() -> tuple[str, ...]:
    return tuple(f"\0{index}" for index in range(limits.INSTANCES_PER_REQUEST))


def _build_quota_count(count: int, key: str) -> Count:
    return Count(count, f"quota {key}", False, [f"quota {key}"])
