"""Prefers the hosts in a moving instance's current cell."""

from steelyard.engine.rules.context import RequestContext
from steelyard.engine.weighers.base import RawWeights, Weigher


def build_raw_weights(context: RequestContext) -> RawWeights | None:
    move_source, cells = context.move_source, context.fleet.hosts.cell
    if move_source is None or not move_source.may_leave_cell:
        return None
    return RawWeights(
        lambda rows: cells.match_value(move_source.cell, rows).astype(float),
        cache_key=("in cell", move_source.cell),
    )


CROSS_CELL_MOVE = Weigher(
    "cross_cell_move", 1_000_000.0, build_raw_weights, "CrossCellWeigher", is_strict=True
)
