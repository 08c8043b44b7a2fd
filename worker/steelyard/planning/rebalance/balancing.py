"""Greedy load balancing: each move lowers the summed squared deviation of the hosts' loads."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from steelyard.engine.api import Column, Mask, Rows
from steelyard.planning.instances import HostedInstance
from steelyard.planning.rebalance.search import RebalanceSearch
from steelyard.planning.utilization import COMMON_CLASSES

# A smaller difference between two hosts' loads does not justify a migration.
MIN_UTILIZATION_GAP = 0.10
# A class that is not being balanced may always rise to this.
_SAFE_UTILIZATION = 0.8
_EPSILON = 1e-9


class _Dimension(NamedTuple):
    """A resource class, or a metric if `resource` is None. `loads` is updated after each move."""

    resource: str | None
    loads: Column
    mask: Mask
    is_balanced: bool


def balance_load(search: RebalanceSearch, resource: str) -> None:
    """Repeatedly take from the most loaded host the instance with the highest gain per transferred GiB."""
    _Balancer(search, resource).run_search()


class _Balancer:
    def __init__(self, search: RebalanceSearch, resource: str) -> None:
        self._search, self._view, utilization = search, search.view, search.utilization
        is_automatic = search.options.resource is None
        self._dimensions = [
            _Dimension(
                name, utilization.compute_host_utilization(name), mask, is_automatic or name == resource
            )
            for name, mask in utilization.local_inventory_masks.items()
            if name in COMMON_CLASSES or name == resource
        ]
        self._dimensions += [
            _Dimension(None, np.nan_to_num(loads), utilization.active_mask & ~np.isnan(loads), is_automatic)
            for loads in self._iter_metric_loads()
        ]
        # On a tie, `resource` is relieved first.
        self._dimensions.sort(key=lambda dimension: dimension.resource != resource)
        self._active_rows = np.flatnonzero(utilization.active_mask)
        self._attempted_ids = {move.instance for move in search.moves}

    def run_search(self) -> None:
        """Later moves can make a skipped host worth relieving, so passes repeat until one adds no move."""
        search, previous_count = self._search, -1
        while len(search.moves) > previous_count and not search.is_truncated:
            previous_count = len(search.moves)
            priorities_mask = np.array([item.mask & item.is_balanced for item in self._dimensions])
            while not search.is_truncated:
                priorities = np.where(priorities_mask, self._compute_priorities(), -np.inf)
                dimension_index, source = divmod(int(priorities.argmax()), priorities.shape[1])
                if priorities[dimension_index, source] == -np.inf:
                    break
                if not self._move_from_host(source, self._dimensions[dimension_index]):
                    priorities_mask[dimension_index, source] = False
                search.on_progress(len(search.moves), search.options.max_moves)

    def _compute_priorities(self) -> Column:
        """Return the loads by dimension and row; -inf where no host is far enough below."""
        priorities = []
        for _, loads, mask, _ in self._dimensions:
            is_source = loads >= loads.min(where=mask, initial=np.inf) + MIN_UTILIZATION_GAP - _EPSILON
            priorities.append(np.where(is_source | self._is_over_limit(loads), loads, -np.inf))
        return np.array(priorities)

    def _is_over_limit(self, loads: Column) -> Mask:
        return loads > self._search.options.max_utilization + _EPSILON

    def _move_from_host(self, source: int, relieved: _Dimension) -> bool:
        """Move one instance that lowers the `relieved` load of host `source`. Return whether one moved."""
        search, targets = self._search, self._active_rows
        is_over_limit = bool(self._is_over_limit(relieved.loads)[source])
        min_gap = _EPSILON if is_over_limit else MIN_UTILIZATION_GAP - _EPSILON
        targets = targets[
            relieved.mask[targets] & (relieved.loads[targets] <= relieved.loads[source] - min_gap)
        ]
        gains_by_size: dict[object, tuple[float, Column]] = {}
        candidates = []
        for instance in search.list_instances(source):
            if instance.id not in self._attempted_ids and search.is_movable(instance):
                if (size := tuple(instance.resources.items())) not in gains_by_size:
                    gains = self._compute_gains(instance, targets, relieved, is_over_limit)
                    gains_by_size[size] = gains.max(initial=0), gains
                if (max_gain := gains_by_size[size][0]) > 0:
                    candidates.append((max_gain / instance.transfer_cost, instance, gains_by_size[size][1]))
        if not candidates:
            search.rejection_count += 1
            search.check_limits(0)
        for _, instance, gains in sorted(candidates, key=lambda candidate: -candidate[0]):
            if not search.check_limits(1):
                break
            rows = targets[np.argsort(-gains, kind="stable")[: np.count_nonzero(gains > 0)]]
            deltas = [self._compute_deltas(instance, dimension) for dimension in self._dimensions]
            if search.move_instances([instance], search.exclude_fragmenting_hosts(instance, rows)):
                self._attempted_ids.add(instance.id)
                destination = self._view.get_row(search.moves[-1].destination)
                for dimension, delta in zip(self._dimensions, deltas, strict=True):
                    dimension.loads[source] -= delta[source]
                    dimension.loads[destination] += delta[destination]
                return True
        return False

    def _compute_gains(
        self, instance: HostedInstance, targets: Rows, relieved: _Dimension, is_over_limit: bool
    ) -> Column:
        """Return the drop in squared deviation for each target; 0 if the move would create a new peak.

        The other dimensions can veto a move, unless the source is over the utilization limit.
        """
        source, peak = instance.row, relieved.loads[instance.row]
        gains, relieved_gains, is_allowed = (
            np.zeros(len(targets)),
            np.zeros(len(targets)),
            np.ones(len(targets), bool),
        )
        for dimension in self._dimensions:
            deltas = self._compute_deltas(instance, dimension)
            if not deltas[source]:
                continue
            mean = dimension.loads.mean(where=dimension.mask)
            source_load, target_loads, target_deltas = (
                dimension.loads[source],
                dimension.loads[targets],
                deltas[targets],
            )
            source_gain = deltas[source] * (2 * (source_load - mean) - deltas[source])
            dimension_gains = source_gain - target_deltas * (2 * (target_loads - mean) + target_deltas)
            max_load = max(peak, source_load, 0 if dimension.is_balanced else _SAFE_UTILIZATION)
            is_lower = target_loads + target_deltas < max_load - _EPSILON
            if dimension.is_balanced and not is_over_limit:
                is_lower &= target_loads <= max_load - MIN_UTILIZATION_GAP + _EPSILON
            is_allowed &= is_lower | (target_deltas == 0)
            if dimension is relieved:
                relieved_gains = dimension_gains
            if dimension.is_balanced:
                gains += dimension_gains
        if is_over_limit:
            gains = np.maximum(gains, relieved_gains * 1e-3)
        return np.where(is_allowed & (relieved_gains > _EPSILON), gains.round(12), 0.0)

    def _compute_deltas(self, instance: HostedInstance, dimension: _Dimension) -> Column:
        """Return the instance's load on each host. Its part of a metric is its part of the allocated VCPU."""
        name = dimension.resource or "VCPU"
        if (capacity := self._view.capacity.get(name)) is None:
            return np.zeros(len(dimension.loads))
        amount = float(instance.resources.get(name, 0))
        if dimension.resource is None:
            allocated = capacity[instance.row] - self._view.free[name][instance.row]
            amount *= dimension.loads[instance.row] * capacity[instance.row] / max(allocated, 1)
        return dimension.mask * (amount / np.maximum(capacity, 1))

    def _iter_metric_loads(self) -> Iterator[Column]:
        """Yield each weighed metric as a load from 0 to 1, where the weigher prefers a low load."""
        for name, weight in self._search.planner.engine.get_metric_weights().items():
            values = self._view.get_metric_column(name)
            max_value = np.nanmax(values, initial=0)
            fractions = values / next(scale for scale in (1, 100, max_value) if max_value <= scale)
            yield fractions if weight < 0 else 1 - fractions
