"""Turns the solver's flows into moves, in an order in which each destination has the capacity."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from steelyard.engine.api import Column
from steelyard.planning.packing.model import Assignment, Item


class Flow(NamedTuple):
    """The items of one class that leave, and equally many rows that receive one."""

    demand: Column
    items: list[Item]
    rows: list[int]


def sort_moves(flows: Sequence[Flow], free: Column, scale: Column) -> Assignment:
    """Pair each flow's items and rows, consuming `flows`. Pairs that deadlock come last.

    An arrival that fits takes the item whose departure does most to make room for a later arrival.
    """
    free, assignment = np.maximum(free, 0), list[tuple[Item, int]]()
    pending_demand = np.zeros_like(free)
    for flow in flows:
        np.add.at(pending_demand.T, flow.rows, flow.demand)

    def compute_relief(demand: Column, row: int) -> tuple[bool, float]:
        """Return whether the host lacks any of `demand`, and the negated deficit that would remain."""
        deficit = np.maximum(pending_demand[:, row] - free[:, row], 0)
        return bool((deficit * demand).any()), -float((np.maximum(deficit - demand, 0) / scale).sum())

    while True:
        candidates = []
        for flow in flows:
            fitting_rows = [row for row in set(flow.rows) if (free[:, row] >= flow.demand).all()]
            if fitting_rows:
                items_by_source = {item[0].row: item for item in flow.items}
                item = items_by_source[max(items_by_source, key=partial(compute_relief, flow.demand))]
                # A host that needs no departures is filled first, since that blocks no other arrival.
                row = min(fitting_rows, key=lambda row: (pending_demand[:, row] > free[:, row]).any())
                candidates.append((compute_relief(flow.demand, item[0].row), flow, item, row))
        if not candidates:
            return assignment + [pair for flow in flows for pair in zip(flow.items, flow.rows, strict=True)]
        _, flow, item, row = max(candidates, key=lambda candidate: candidate[0])
        flow.items.remove(item)
        flow.rows.remove(row)
        free[:, item[0].row] += flow.demand
        free[:, row] -= flow.demand
        pending_demand[:, row] -= flow.demand
        assignment.append((item, row))
