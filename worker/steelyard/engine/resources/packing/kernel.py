"""Computes placement costs. It runs both interpreted and compiled, so it uses only what numba supports.

A host's value is the sum, over sizes, of the size's price times the number of such instances that fit, less
its stranded capacity: the mean free fraction of its classes less the lowest. The unit is the largest host.
The innermost loops run over hosts, so that they are vectorized.
"""

import math

import numpy as np
from numpy.typing import NDArray

from steelyard.engine.state.columns import Rows
from steelyard.engine.state.device_usage import Floats
from steelyard.util.pointers import to_byte_pointer, to_float_pointer

# Columns of a size: its price, its number of NUMA nodes (0 for none), its part on each node in the
# NODE_VALUE_COUNT node resources, and then its amount of each class.
PRICE, NODE_COUNT, FIRST_NODE_AMOUNT, NODE_VALUE_COUNT = 0, 1, 2, 4
FIRST_AMOUNT = FIRST_NODE_AMOUNT + NODE_VALUE_COUNT
# Columns of a class: the addresses of its free and capacity columns, that of the mask of the hosts on which
# pools serve it (or 0), and its capacity on the largest host.
_FREE, _CAPACITY, _POOLED, _MAX_CAPACITY = range(4)
# The weight of the square of a fractional fit, which departures may complete.
_FRACTION_WEIGHT = 0.65
# The weight of the square root of the free share of a host's scarcest class. It keeps empty hosts empty.
_BEST_FIT_WEIGHT = 0.6
# Of nodes that lose the same value, the fullest is taken.
_NODE_TIEBREAK_WEIGHT = 1e-6
# Any count above this is as good as unlimited.
_MAX_COUNT = 1e6
MAX_COST = 1e9


def fill_costs(
    sizes: Floats, request: Floats, classes: NDArray[np.int64], rows: Rows, nodes: Floats, costs: Floats
) -> None:
    """Store in `costs`, by node and host, the cost of placing `request` on each of `rows`.

    `request` is a row like those of `sizes`, with the cost of one unit of value in place of a price. `nodes`
    is empty unless the request has a NUMA topology. It then has the free node resources by host and node, and
    -1 for a missing node. Only a request for one node has a cost for each: MAX_COST where it does not fit.
    """
    host_count = len(rows)
    free = np.empty((len(classes), host_count))
    _read_hosts(request, classes, rows, free, costs[0])
    for node in range(1, len(costs)):
        costs[node] = costs[0]
    # Each has the fits before and after the request.
    host_fits, node_fits = np.empty((2, host_count)), np.empty((2, nodes.shape[1]))
    placed_nodes = _select_nodes(request, nodes, costs)
    for size in sizes:
        _count_host_fits(size, request, free, host_fits)
        price, part_count = size[PRICE] * request[PRICE], int(size[NODE_COUNT])
        for option in range(len(costs)):
            if not (part_count and nodes.shape[1]):
                for host in range(host_count):
                    costs[option, host] += price * (host_fits[0, host] - host_fits[1, host])
                continue
            for host in range(host_count):
                for node in range(nodes.shape[1]):
                    taken = placed_nodes[host, node] and (len(costs) == 1 or node == option)
                    node_fits[0, node] = _count_node_fits(size, nodes[host, node], request, False)
                    node_fits[1, node] = _count_node_fits(size, nodes[host, node], request, taken)
                before = min(host_fits[0, host], _count_guest_fits(node_fits[0], part_count))
                after = min(host_fits[1, host], _count_guest_fits(node_fits[1], part_count))
                costs[option, host] += price * (before - after)


def _read_hosts(request: Floats, classes: NDArray[np.int64], rows: Rows, free: Floats, costs: Floats) -> None:
    """Store `free` by class and host, infinite where pools serve it, and the costs that no size affects."""
    for host, row in enumerate(rows):
        # Shares are of the largest host and fractions of this one, in the request's classes.
        class_count, share_sum, used_sum = 0, 0.0, 0.0
        min_free_share = min_before = min_after = math.inf
        for index in range(len(classes)):
            if classes[index, _POOLED] and to_byte_pointer(classes[index, _POOLED])[row]:
                free[index, host] = math.inf
                continue
            free[index, host] = free_amount = max(to_float_pointer(classes[index, _FREE])[row], 0.0)
            amount, capacity = request[FIRST_AMOUNT + index], to_float_pointer(classes[index, _CAPACITY])[row]
            if amount > 0 and capacity > 0:
                class_count += 1
                max_capacity = max(classes[index, _MAX_CAPACITY], capacity)
                before, used = free_amount / capacity, amount / capacity
                share_sum, used_sum = share_sum + capacity / max_capacity, used_sum + used
                min_free_share = min(min_free_share, free_amount / max_capacity)
                min_before, min_after = min(min_before, before), min(min_after, before - used)
        costs[host] = 0.0
        if class_count:
            newly_stranded = (min_before - min_after - used_sum / class_count) * share_sum / class_count
            costs[host] = request[PRICE] * newly_stranded + _BEST_FIT_WEIGHT * math.sqrt(min_free_share)


def _select_nodes(request: Floats, nodes: Floats, costs: Floats) -> NDArray[np.bool_]:
    """Return, by host and node, whether the request may take it.

    A request for several takes those with the most fits. For a request for one, add each node's tiebreak, or
    MAX_COST, to `costs`.
    """
    is_selected, fits = np.zeros(nodes.shape[:2], np.bool_), np.empty(nodes.shape[1])
    for host in range(len(nodes)):
        for node in range(len(fits)):
            fits[node] = _count_node_fits(request, nodes[host, node], request, False)
        if request[NODE_COUNT] == 1:
            for node in range(len(fits)):
                is_selected[host, node] = fits[node] >= 1
                costs[node, host] += -_NODE_TIEBREAK_WEIGHT / fits[node] if fits[node] >= 1 else MAX_COST
        else:
            for _ in range(min(int(request[NODE_COUNT]), len(fits))):
                best_node = fits.argmax()
                is_selected[host, best_node], fits[best_node] = True, -1.0
    return is_selected


def _count_host_fits(size: Floats, request: Floats, free: Floats, fits: Floats) -> None:
    """Store in `fits` how often `size` fits in `free`, before and after `request`."""
    for host in range(free.shape[1]):
        fits[0, host] = fits[1, host] = _MAX_COUNT
    for index in range(len(free)):
        if size[FIRST_AMOUNT + index] > 0:
            reciprocal, amount = 1 / size[FIRST_AMOUNT + index], request[FIRST_AMOUNT + index]
            for host in range(free.shape[1]):
                fits[0, host] = min(fits[0, host], free[index, host] * reciprocal)
                fits[1, host] = min(fits[1, host], (free[index, host] - amount) * reciprocal)
    for host in range(free.shape[1]):
        fits[0, host], fits[1, host] = _discount_fraction(fits[0, host]), _discount_fraction(fits[1, host])


def _count_node_fits(size: Floats, node: Floats, request: Floats, has_request: bool) -> float:
    """Return how many parts of `size` fit in `node`, with a part of `request` on it if `has_request`."""
    count = _MAX_COUNT
    for index in range(NODE_VALUE_COUNT):
        if size[FIRST_NODE_AMOUNT + index] > 0:
            remaining = node[index] - (request[FIRST_NODE_AMOUNT + index] if has_request else 0.0)
            count = min(count, remaining / size[FIRST_NODE_AMOUNT + index])
    return max(count, 0.0) if node[0] >= 0 else 0.0


def _count_guest_fits(node_fits: Floats, part_count: int) -> float:
    """Return how many instances fit that each take `part_count` different nodes. It overwrites `node_fits`.

    This is `count_disjoint_subsets`, for fractions.
    """
    total, count = 0.0, math.inf
    for node in range(len(node_fits)):
        node_fits[node] = _discount_fraction(node_fits[node])
        total += node_fits[node]
    for remaining_count in range(part_count, 1, -1):
        count, best_node = min(count, total / remaining_count), node_fits.argmax()
        total -= node_fits[best_node]
        node_fits[best_node] = 0.0
    return min(count, total)


def _discount_fraction(count: float) -> float:
    count = max(count, 0.0)
    whole_count: float = np.floor(count + 1e-9)
    return whole_count + _FRACTION_WEIGHT * (count - whole_count) * (count - whole_count)
