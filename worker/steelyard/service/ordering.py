"""Reorders a batch so that equal requests are adjacent, which lets the engine reuse its ranking."""

from collections.abc import Hashable

from steelyard.messages.methods import HOST_KEY_PREFIX
from steelyard.service.rpc import RpcCall
from steelyard.service.wait_policy import get_retry_order


def sort_calls(calls: list[RpcCall]) -> list[RpcCall]:
    """Return `calls` in execution order. Retries of waiting requests come last, to delay no other."""
    retries = [call for call in calls if _is_retry(call)]
    if not retries:
        return group_calls_by_size(calls)
    retries.sort(key=lambda call: get_retry_order(call.params, call.message.arrived_at))
    return group_calls_by_size([call for call in calls if not _is_retry(call)]) + retries


def _is_retry(call: RpcCall) -> bool:
    return call.message.is_forwarded and call.method.name == "select_destinations"


def group_calls_by_size(calls: list[RpcCall]) -> list[RpcCall]:
    """Only selections, releases and agents' calls move, and never past a call about the same instance."""
    if len(calls) < 2:
        return calls
    ordered_calls: list[RpcCall] = []
    groups = _create_groups()
    seen_instances: set[str] = set()
    for call in calls:
        method, params = call.method.name, call.params
        is_instance_call = method == "select_destinations" or method == "release"
        if not is_instance_call and call.message.delivery.routing_key.startswith(HOST_KEY_PREFIX):
            groups["agents"].append(call)
            continue
        if not is_instance_call or not seen_instances.isdisjoint(params.instances):
            for group in groups.values():
                ordered_calls += group
            groups, seen_instances = _create_groups(), set()
        if is_instance_call:
            seen_instances.update(params.instances)
            group_key = method if method == "release" else tuple((params.resources or {}).values())
            groups.setdefault(group_key, []).append(call)
        else:
            ordered_calls.append(call)
    for group in groups.values():
        ordered_calls += group
    return ordered_calls


def _create_groups() -> dict[Hashable, list[RpcCall]]:
    """Agents' calls and releases come first, since both can free capacity."""
    return {"agents": [], "release": []}
