"""Weighs preferred tags minus avoided tags, of the host and of the pools assigned on it."""

from steelyard.engine.resources.pools import PoolAllocator
from steelyard.engine.rules.context import RequestContext
from steelyard.engine.state.columns import Operand
from steelyard.engine.weighers.base import RawWeights, Weigher


def build_raw_weights(context: RequestContext) -> RawWeights | None:
    tag_plan, pool_allocator = context.tag_plan, context.get_allocator(PoolAllocator)
    operands = tag_plan.score_operands
    if pool_allocator and any(strategy.weight for strategy, _ in tag_plan.pool_strategies):
        operands = [*operands, Operand(pool_allocator.get_tag_scores())]
    else:
        pool_allocator = None

    def refresh_operands() -> int:
        tag_plan.tag_index.refresh_columns()
        return pool_allocator.refresh_assignments() if pool_allocator else 0

    cached_weights = RawWeights(operands, "none", refresh=refresh_operands)
    if not tag_plan.uncached_soft_tags:
        return cached_weights if operands else None
    return cached_weights._replace(
        values=lambda rows: cached_weights.read_values(rows) + tag_plan.compute_uncached_scores(rows),
        is_host_local=not tag_plan.reads_pools,
    )


TAG = Weigher("tag", 1_000.0, build_raw_weights, is_strict=True)
