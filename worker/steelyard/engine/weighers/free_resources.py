"""Weighs free memory, CPUs and disk. A positive multiplier spreads, and a negative one packs."""

from functools import partial

import numpy as np

from steelyard.engine.rules.context import RequestContext
from steelyard.engine.state.columns import Column, Operand, Rows
from steelyard.engine.weighers.base import RawWeights, Weigher


def build_raw_weights(resource_class: str, context: RequestContext) -> RawWeights | None:
    hosts, free_capacity = context.fleet.hosts, context.free_capacity
    max_free_pool, uses_nova_scoring = (
        free_capacity.get_max_free_pool(resource_class),
        context.uses_nova_scoring,
    )
    if max_free_pool is None:
        if resource_class not in hosts.free:
            return None
    elif free_capacity.has_uniform_pools and not uses_nova_scoring:
        pooled_mask = free_capacity.get_pooled_mask(resource_class)
        if pooled_mask is not None and pooled_mask.any():
            return None
    free = free_capacity.get_column(hosts.free, resource_class)
    capacity = free_capacity.get_column(hosts.capacity, resource_class)
    if context.fleet.config.filter_scheduler.weigh_by == "share" and not uses_nova_scoring:

        def compute_free_fraction(rows: Rows) -> Column:
            return free.take(rows) / np.maximum(capacity.take(rows), 1)

        raw_weights = RawWeights(compute_free_fraction, cache_key=("free fraction", resource_class))
        pool_values = max_free_pool.free_fractions if max_free_pool else None
    else:
        raw_weights, pool_values = RawWeights(free), max_free_pool.free_amounts if max_free_pool else None
        if uses_nova_scoring:
            nova_capacity = free_capacity.get_column(hosts.nova_capacity, resource_class)
            raw_weights = RawWeights(
                (Operand(free), Operand(capacity, -1.0), Operand(nova_capacity)), "from zero"
            )
    if max_free_pool is None:
        return raw_weights
    pool_operand = Operand(free_capacity.pool_set_indices, table=pool_values)
    return raw_weights._replace(
        pool_operand=pool_operand,
        refresh=max_free_pool.refresh,
        is_fully_pooled=free_capacity.is_fully_pooled(resource_class),
    )


RAM = Weigher("ram", 1.0, partial(build_raw_weights, "MEMORY_MB"), "RAMWeigher")
CPU = Weigher("cpu", 1.0, partial(build_raw_weights, "VCPU"), "CPUWeigher")
DISK = Weigher("disk", 1.0, partial(build_raw_weights, "DISK_GB"), "DiskWeigher")
