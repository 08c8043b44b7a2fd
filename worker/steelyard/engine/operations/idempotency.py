"""Makes `select_destinations` idempotent for an instance that already has a host."""

from collections import Counter
from collections.abc import Collection

from steelyard.engine.operations.moves import build_move_ask, strip_device_ids
from steelyard.engine.resources.numa.moves import get_requested_resources
from steelyard.engine.rules.context import drop_zero_amounts
from steelyard.engine.state.fleet import Fleet
from steelyard.engine.state.records import HostAllocation, Instance
from steelyard.messages.errors import Conflict
from steelyard.messages.placing import Ask, SelectDestinations


def find_existing_allocation(
    fleet: Fleet, name: str, instance: Instance, request: SelectDestinations, ignored_hosts: Collection[str]
) -> HostAllocation | None:
    """Return the allocation that already satisfies `request`, or None if a host must be selected."""
    if request.move and name in fleet.admission.preemption_id_by_victim:
        raise Conflict(f"instance {name} is being preempted, so it cannot move")
    placed_instance = instance.destination if request.move else instance
    if placed_instance is None:
        return None
    allocation = placed_instance.allocations[0]
    host = fleet.hosts.names[fleet.hosts.row_by_key[allocation.host]]
    if allocation.host in ignored_hosts:
        if placed_instance.destination:
            raise Conflict(f"instance {name} is moving from {host}: finish the move first")
        if not allocation.claimed_at and not (
            request.move and allocation.host == instance.allocations[0].host
        ):
            advice = "finish the move first" if request.move else "use move"
            raise Conflict(f"{host} reports instance {name}, so it cannot be placed again: {advice}")
        return None
    if request.move:
        is_same_request = request.resources is None or _matches_request(
            placed_instance, build_move_ask(fleet, instance, request)[0]
        )
    else:
        is_same_request = _matches_request(placed_instance, request)
    # A retried move need not repeat its fields.
    is_preemptible = placed_instance.priority is not None
    if (request.preemptible is not None or not request.move) and bool(request.preemptible) != is_preemptible:
        raise Conflict(
            f"instance {name} is claimed on {host} with preemptible: {str(is_preemptible).lower()}"
        )
    if (request.reservation or not request.move) and request.reservation != allocation.reservation:
        raise Conflict(
            f"instance {name} is claimed on {host} with reservation: {allocation.reservation or 'null'}"
        )
    if not is_same_request:
        raise Conflict(f"instance {name} is claimed on {host} with other resources, pools, devices or numa")
    return allocation


def _matches_request(instance: Instance, request: Ask) -> bool:
    allocation, stored_ask = instance.allocations[0], instance.decode_ask()
    resources = drop_zero_amounts(request.resources or {})
    allocated_resources = drop_zero_amounts(get_requested_resources(allocation, stored_ask))
    if stored_ask is None:
        # Of an adopted instance only the outcome is known, not the entries that led to it.
        requested = sum((Counter(entry.resources) for entry in request.pools or ()), Counter(resources))
        allocated = sum((Counter(use.resources) for use in allocation.pools), Counter(allocated_resources))
        return requested == allocated and sum(entry.count for entry in request.devices or ()) == len(
            allocation.devices
        )
    # A move has dropped the device ids that the first request named.
    return (
        resources in (drop_zero_amounts(stored_ask.resources or {}), allocated_resources)
        and stored_ask.numa == request.numa
        and (stored_ask.pools or ()) == (request.pools or ())
        and all(
            (stored_entries or ()) in (requested_entries or (), strip_device_ids(requested_entries))
            for stored_entries, requested_entries in (
                (stored_ask.devices, request.devices),
                (stored_ask.init_devices, request.init_devices),
            )
        )
    )
