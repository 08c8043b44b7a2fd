"""Enforces quotas. The mirror's counters decide, and limits in the commit guard the decision."""

from steelyard.engine.scheduling.request_cache import RequestCache
from steelyard.engine.state.fleet import Fleet
from steelyard.engine.state.quotas import DEVICE_MEMORY_KEY, INSTANCES_KEY, PREEMPTIBLE_KEY, PROJECT_PREFIX
from steelyard.engine.state.transaction import Transaction
from steelyard.messages.admin import Nothing, Usage
from steelyard.messages.admission import QuotaList, QuotaView
from steelyard.messages.errors import QuotaExceeded
from steelyard.messages.placing import Ask


def list_quotas(request_cache: RequestCache, transaction: Transaction, request: Nothing) -> QuotaList:
    fleet = transaction.fleet
    return QuotaList(
        [
            QuotaView(
                project,
                {
                    key: Usage(limit, fleet.get_counter(PROJECT_PREFIX + project, key))
                    for key, limit in limits.items()
                },
            )
            for project, limits in sorted(fleet.quota_limits.items())
        ]
    )


def check_quota(transaction: Transaction, ask: Ask, unplaced_count: int = 0) -> None:
    """Raise QuotaExceeded if the transaction and `unplaced_count` more of `ask` exceed a limit."""
    fleet, project = transaction.fleet, ask.project or ""
    limits = fleet.quota_limits.get(project)
    if not limits:
        return
    owner = PROJECT_PREFIX + project
    transaction.limits[owner] = limits
    counters = fleet.counters.get(owner, {})
    for key, limit in limits.items():
        unplaced_amount = unplaced_count * _get_min_amount(ask, key) if unplaced_count else 0
        total = counters.get(key, 0) + unplaced_amount
        if (
            total > limit
            and (requested := transaction.deltas.get(owner, {}).get(key, 0) + unplaced_amount) > 0
        ):
            raise QuotaExceeded(
                f"the quota of project {project} limits {key} to {limit:,}: "
                f"{total - requested:,} in use, {requested:,} requested",
                project=project,
                resource=key,
                limit=limit,
                used=total - requested,
                requested=requested,
            )


def count_quota_fits(fleet: Fleet, ask: Ask) -> tuple[int, str] | None:
    """Return the most instances of `ask` that the quota allows, and the limiting key; None if none limits."""
    project = ask.project or ""
    fits = [
        (max(limit - fleet.get_counter(PROJECT_PREFIX + project, key), 0) // amount, key)
        for key, limit in fleet.quota_limits.get(project, {}).items()
        if (amount := _get_min_amount(ask, key))
    ]
    return min(fits, default=None)


def is_quota_host_dependent(fleet: Fleet, ask: Ask) -> bool:
    """Return whether `count_quota_fits` is only an upper bound, because the host decides an amount."""
    limits = fleet.quota_limits.get(ask.project or "", {})
    has_host_sized_entry = bool(ask.init_devices) or any(
        entry.memory_mb is None for entry in ask.devices or ()
    )
    return not ask.preemptible and DEVICE_MEMORY_KEY in limits and has_host_sized_entry


def _get_min_amount(ask: Ask, key: str) -> int:
    """Return the least that one instance of `ask` counts under `key`."""
    if ask.preemptible:
        return int(key == PREEMPTIBLE_KEY)
    if key == INSTANCES_KEY:
        return 1
    if key == DEVICE_MEMORY_KEY:
        return sum([entry.count * (entry.memory_mb or 0) for entry in ask.devices or ()])
    amount = ask.resources.get(key, 0) if ask.resources else 0
    for entry in ask.pools or ():
        amount += entry.resources.get(key, 0)
    return amount + 1 if key == "PCPU" and ask.numa and ask.numa.isolate_emulator else amount
