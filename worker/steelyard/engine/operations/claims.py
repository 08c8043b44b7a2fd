"""Turns a selected host into a claim, with the guards that keep it valid under concurrent commits."""

from steelyard.engine.rules.context import RequestContext
from steelyard.engine.rules.host_fields import FREE_CLASSES
from steelyard.engine.scheduling.pipeline import HostConstraints, Pipeline
from steelyard.engine.scheduling.rejections import build_no_valid_host_error
from steelyard.engine.state.fleet import Fleet
from steelyard.engine.state.records import HOST, HOST_STATUS, HostAllocation
from steelyard.engine.state.transaction import Transaction
from steelyard.engine.state.usage import INSTANCES, IO_OPS
from steelyard.messages.errors import Error, Unavailable
from steelyard.messages.placing import Selection
from steelyard.messages.reports import PoolUse

_COUNTER_BY_FIELD = FREE_CLASSES | {"instance_count": INSTANCES, "io_ops": IO_OPS}


def create_claim(transaction: Transaction, context: RequestContext, row: int) -> HostAllocation:
    """Return a claim on `row`. Call it before writing the instance: guards use the filtered state."""
    fleet = transaction.fleet
    key = fleet.hosts.keys[row]
    allocation = HostAllocation(key, {}, fleet.now, is_building=True)
    transaction.guard_version(HOST.prefix + key)
    for allocator in context.allocators:
        allocator.allocate(transaction, row, allocation)
    if (
        context.tag_plan.dynamic_filter_fields
        or context.plugin_free_classes
        or context.has_plugin_read_metrics
    ):
        _guard_filter_inputs(transaction, context, key)
    return allocation


def build_no_host_error(pipeline: Pipeline, constraints: HostConstraints, message_suffix: str) -> Error:
    """Return the error for a request that no host is valid for."""
    if not pipeline.context.fleet.hosts.up.any():
        return Unavailable("no host is up: none has reported within host_down_after_s")
    return build_no_valid_host_error(pipeline, constraints, message_suffix)


def build_selection(
    fleet: Fleet, name: str, allocation: HostAllocation, weight: float, alternates: list[str]
) -> Selection:
    hosts = fleet.hosts
    row = hosts.row_by_key[allocation.host]
    resources, pools = split_pool_resources(fleet, allocation)
    return Selection(
        name,
        hosts.names[row],
        hosts.cell[row],
        hosts.zone[row],
        weight,
        resources,
        pools,
        allocation.devices,
        alternates,
        allocation.numa,
    )


def split_pool_resources(
    fleet: Fleet, allocation: HostAllocation
) -> tuple[dict[str, int], tuple[PoolUse, ...]]:
    """Return resources and pools for a response: a class that a pool serves appears under that pool."""
    resources, pools = allocation.resources.copy(), allocation.pools
    if fleet.pools.served_classes:
        for name in allocation.resources:
            if pool := fleet.pools.find_serving_pool(allocation, name):
                pools += (PoolUse(pool, {name: resources.pop(name)}),)
    return resources, pools


def _guard_filter_inputs(transaction: Transaction, context: RequestContext, key: str) -> None:
    """Guard the usage and metrics of host `key` that tags and plug-in filters have read."""
    pools, counters = transaction.fleet.pools, list(context.plugin_free_classes)
    reads_metrics = context.has_plugin_read_metrics
    for field in context.tag_plan.dynamic_filter_fields:
        if field.name == "metrics":
            reads_metrics = True
        elif field.name in _COUNTER_BY_FIELD:
            counters.append(_COUNTER_BY_FIELD[field.name])
    if reads_metrics:
        transaction.guard_version(HOST_STATUS.prefix + key)
    for counter in counters:
        pool_counter_keys = [
            pools.build_counter_key(pool.name)
            for pool in pools.get_pool_set(key).serving_pools.get(counter, ())
        ]
        for owner in pool_counter_keys or [key]:
            transaction.guard_counter(owner, counter)
