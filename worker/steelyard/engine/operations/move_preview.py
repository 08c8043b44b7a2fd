"""Evaluates the destinations of a move without claiming, as arrays for the planners."""

from collections.abc import Hashable, Sequence

import numpy as np

from steelyard.engine.operations.claims import split_pool_resources
from steelyard.engine.operations.moves import build_move_ask
from steelyard.engine.rules.base import Filter
from steelyard.engine.scheduling.capacity import count_fits
from steelyard.engine.scheduling.constraints import add_group_constraints
from steelyard.engine.scheduling.first_choice import FIRST_CHOICE
from steelyard.engine.scheduling.pipeline import NO_CONSTRAINTS, HostConstraints
from steelyard.engine.scheduling.rejections import collect_rejections
from steelyard.engine.scheduling.request_cache import RequestCache
from steelyard.engine.state.columns import Column, Mask, Rows
from steelyard.engine.state.records import Instance
from steelyard.engine.weighers import WEIGHERS
from steelyard.messages.placing import Search
from steelyard.messages.rejections import Rejection

_PREFERENCE_WEIGHERS = [weigher for weigher in WEIGHERS if weigher.name in ("tag", "build_failure", "pci")]


class MovePreview:
    """The move of one instance. Results reflect the fleet at the time of each call.

    Only `rank_hosts`, `select_host` and `list_rejections` apply its group. None excludes its source host.
    """

    def __init__(self, request_cache: RequestCache, instance: Instance, request: Search) -> None:
        self._request_cache, self._fleet, self._instance = request_cache, request_cache.fleet, instance
        self.ask, move_source = build_move_ask(self._fleet, instance, request)
        self._compiled_request = request_cache.compile_request(self.ask, 1, move_source)
        self._pipeline = self._compiled_request.pipeline

    @property
    def cache_key(self) -> Hashable:
        """Equal for moves that have the same filters and weighers."""
        return self._pipeline

    @property
    def local_resources(self) -> dict[str, int]:
        """The amounts that the instance takes from its host, as opposed to shared pools."""
        return split_pool_resources(self._fleet, self._instance.allocations[0])[0]

    @property
    def is_additive(self) -> bool:
        """Whether a host that is valid now stays valid while it has the amounts and instance slots free."""
        return all(
            host_filter.is_static or host_filter.kind in ("resource", "limit", "metric", "pool")
            for host_filter in self._pipeline.list_filters(NO_CONSTRAINTS)
            if host_filter.kind != "tag" or self._pipeline.context.tag_plan.dynamic_filter_fields
        )

    def list_eligible_rows(self) -> Rows:
        """Return the hosts that pass the filters that do not depend on usage."""
        return np.flatnonzero(self._pipeline.get_static_mask())

    def filter_hosts(self, rows: Rows | None = None) -> Rows:
        """Return the valid hosts among `rows`, in that order; by default among all hosts."""
        return self._pipeline.filter_hosts(NO_CONSTRAINTS, rows)

    def count_fits(self, valid_rows: Rows) -> Column:
        """Return how many such instances fit on each host of `valid_rows`."""
        return count_fits(self._pipeline.context, valid_rows, is_sequential=True).counts

    def rank_hosts(self, rows: Rows) -> Rows:
        """Return the valid hosts among `rows`, highest weight first."""
        constraints = self._add_group(NO_CONSTRAINTS)
        rows = self._pipeline.filter_hosts(constraints, rows)
        return (
            rows[np.argsort(-self._pipeline.weigh_rows(constraints, rows), kind="stable")]
            if len(rows)
            else rows
        )

    def select_host(self, rows: Rows) -> Rows:
        """Return the first element of `rank_hosts`, if any, without weighing every host again."""
        mask = np.zeros(self._fleet.hosts.size, bool)
        mask[rows] = True
        constraints = self._add_group(HostConstraints([Filter("named", mask.__getitem__, "")]))
        result = self._pipeline.select_host(constraints, FIRST_CHOICE) if len(rows) else None
        return np.array([result.row] if result else [], np.intp)

    def build_preference_mask(self, source_row: int) -> Mask:
        """Return the hosts that score at least as well as `source_row` for tags, build failures and PCI."""
        context, rows = self._pipeline.context, np.arange(self._fleet.hosts.size)
        mask = np.ones(len(rows), bool)
        for weigher in _PREFERENCE_WEIGHERS:
            if weigher.name in context.multipliers and (raw_weights := weigher.build_raw_weights(context)):
                multiplier = np.broadcast_to(context.multipliers[weigher.name], len(rows))[source_row]
                scores = raw_weights.read_values(rows) * raw_weights.max_score * multiplier
                mask &= ~(scores < scores[source_row])
        return mask

    def list_rejections(self, excluded_masks: Sequence[tuple[str, Mask]]) -> list[Rejection]:
        """Count the hosts that each rule rejects. `excluded_masks` has further reasons, which come first."""
        filters = [Filter("named", (~mask).take, reason) for reason, mask in excluded_masks]
        return collect_rejections(self._pipeline, self._add_group(HostConstraints(filters)))

    def _add_group(self, constraints: HostConstraints) -> HostConstraints:
        return add_group_constraints(
            self._request_cache, self._compiled_request, constraints, [self._instance]
        )
