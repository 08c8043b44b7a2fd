"""The filters and weighers of one compiled request. It is reused while the hosts change."""

from collections.abc import Sequence
from functools import partial
from random import Random
from typing import Final, NamedTuple, get_args

import numpy as np

from steelyard.engine.rules.base import Filter, apply_filters
from steelyard.engine.rules.context import RequestContext
from steelyard.engine.rules.filters import iter_filters
from steelyard.engine.rules.groups import GroupMembers
from steelyard.engine.rules.plugins import FILTER_ENTRY_POINT_GROUP, call_plugin
from steelyard.engine.scheduling.compiled_config import CompiledConfig
from steelyard.engine.scheduling.ranking import Ranker, WeigherTerm
from steelyard.engine.scheduling.selection import SelectionResult, select_from_mask
from steelyard.engine.state.columns import ALL_ROWS, BLOCK_SIZE, Column, Mask, Operand, Rows
from steelyard.engine.state.row_cache import RowCache
from steelyard.engine.weighers.base import RawWeights, Weigher
from steelyard.engine.weighers.soft_affinity import SOFT_WEIGHERS, build_group_weights
from steelyard.messages.rejections import RejectionKind

_KIND_ORDER: Final = get_args(RejectionKind)


class HostConstraints(NamedTuple):
    """The filters and the group that one decision adds to its pipeline."""

    filters: Sequence[Filter] = ()
    members: GroupMembers | None = None


NO_CONSTRAINTS: Final = HostConstraints()


class Pipeline:
    def __init__(self, context: RequestContext, compiled_config: CompiledConfig) -> None:
        self.context, self._fleet, self._hosts = context, context.fleet, context.fleet.hosts
        filters = list(iter_filters(context))
        for allocator in context.allocators:
            filters += allocator.build_filters()
        for name in compiled_config.plugin_filters:
            passes = partial(call_plugin, FILTER_ENTRY_POINT_GROUP, name, context)
            filters.append(Filter("plugin", passes, f"fail filter {name}", name=name))
        self._static_filters: list[Filter] = []
        # The kernel applies the minimums, and the cached results of the costly filters.
        self._minimum_filters: list[Filter] = []
        self._costly_filters: list[Filter] = []
        # Python applies these to the kernel's candidate mask.
        self._mask_filters: list[Filter] = []
        minimums: list[Operand] = []
        for host_filter in filters:
            if host_filter.is_static:
                self._static_filters.append(host_filter)
            elif host_filter.minimum:
                self._minimum_filters.append(host_filter)
                minimums.append(Operand(*host_filter.minimum))
            elif host_filter.is_costly:
                cache = RowCache(self._hosts, True)
                self._costly_filters.append(host_filter._replace(cache=cache))
                minimums.append(Operand(cache.values))
            else:
                self._mask_filters.append(host_filter)
        self._static_mask, self._spec_version = self._hosts.known, -1

        # The terms that Python computes, by index in `_terms`.
        self._computed_terms: list[tuple[int, RawWeights, RowCache]] = []
        self._terms: list[WeigherTerm] = []
        for multiplier in compiled_config.multipliers:
            weigher = multiplier.weigher
            if weigher.name in context.multipliers and (raw_weights := weigher.build_raw_weights(context)):
                self._terms.append(self._build_term(weigher, raw_weights))
        # Plug-ins and the like must be given exactly the valid hosts.
        self._needs_valid_rows = not (
            all(raw_weights.is_host_local for _, raw_weights, _ in self._computed_terms)
            and all(host_filter.is_columnar for host_filter in self._mask_filters)
        )
        self._defers_filters = (
            bool(self._costly_filters) and not self._needs_valid_rows and self._hosts.size > BLOCK_SIZE
        )
        self._refresh_functions = [item.refresh for item in self._minimum_filters if item.refresh]
        self._is_kernel_only = not (
            self._costly_filters or self._mask_filters or self._computed_terms or self._refresh_functions
        )
        self._ranker = Ranker(self._hosts, minimums, self._terms, may_partition=not self._defers_filters)

    def estimate_bytes(self) -> int:
        """Return roughly how much memory the pipeline retains."""
        filter_count = len(self._static_filters) + len(self._list_dynamic_filters())
        private_terms = [term for term in self._computed_terms if term[1].cache_key is None]
        # Two masks and the kernel's blocks; then the row caches, and those of the allocators.
        bytes_per_host = (
            4 + 2 * len(self._costly_filters) + 9 * (len(private_terms) + len(self.context.allocators) - 1)
        )
        return 8_000 + 800 * filter_count + bytes_per_host * self._hosts.size

    def list_filters(self, constraints: HostConstraints) -> list[Filter]:
        """Return the filters in the order of reporting. A lack of free capacity precedes `max_unit`."""
        own_filters = sorted(
            (*self._static_filters, *self._list_dynamic_filters()),
            key=lambda host_filter: (
                host_filter.kind == "resource" and host_filter.is_static,
                _KIND_ORDER.index(host_filter.kind),
            ),
        )
        return [
            part
            for host_filter in (*constraints.filters, *own_filters)
            for part in (host_filter.list_parts() if host_filter.list_parts else (host_filter,))
        ]

    def get_static_mask(self) -> Mask:
        """Return the hosts that pass the static filters. The mask must not be modified."""
        if self._spec_version != self._hosts.spec_version:
            mask = self._hosts.known.copy()
            for host_filter in self._static_filters:
                mask &= host_filter.passes(ALL_ROWS)
            self._static_mask, self._spec_version = mask, self._hosts.spec_version
        return self._static_mask

    def filter_hosts(self, constraints: HostConstraints, rows: Rows | None = None) -> Rows:
        """Return the valid hosts, among `rows` if given."""
        if rows is None:
            return self._build_valid_mask(constraints).nonzero()[0]
        filters = (*constraints.filters, *self._list_dynamic_filters())
        return apply_filters(rows[self.get_static_mask()[rows]], filters)

    def select_host(self, constraints: HostConstraints, rng: Random) -> SelectionResult | None:
        """Return the selection that weighing every host gives, or None if no host is valid."""
        ranker = self._ranker
        if self._is_kernel_only and constraints is NO_CONSTRAINTS:
            ranker.set_extra_term(None)
            return select_from_mask(ranker, self.get_static_mask(), self._fleet, rng)
        mask = self._build_candidate_mask(constraints, self._defers_filters)
        self._prepare_terms(ranker, constraints, mask)
        batch_size = 1
        while (result := select_from_mask(ranker, mask, self._fleet, rng)) and self._defers_filters:
            # The kernel assumes that hosts without a cached result pass the costly filters. The selection is
            # exact if the hosts in it do, and also those that set the scales.
            if self._check_costly_filters(
                [*result.top_rows, *result.alternate_rows, *ranker.find_extreme_rows(1, False)]
            ):
                break
            self._fleet.deadline.check_expiry()
            if batch_size > 1:
                self._check_costly_filters(ranker.find_extreme_rows(batch_size, True))
            batch_size = min(3 * batch_size, self._hosts.size)
        return result

    def select_with_weights(
        self, constraints: HostConstraints, rng: Random, extra_terms: Sequence[WeigherTerm] = ()
    ) -> tuple[int, Column] | None:
        """Return the winner's row and every row's weight, -inf if invalid; or None if no host is valid."""
        if extra_terms:
            ranker, mask = (
                Ranker(self._hosts, (), [*self._terms, *extra_terms]),
                self._build_valid_mask(constraints),
            )
        else:
            ranker, mask = self._ranker, self._build_candidate_mask(constraints, False)
        self._prepare_terms(ranker, constraints, mask)
        result = select_from_mask(ranker, mask, self._fleet, rng)
        return None if result is None else (result.row, ranker.compute_weights())

    def rank_hosts(
        self, constraints: HostConstraints, max_count: int
    ) -> tuple[Ranker, list[int], list[float]]:
        """Return the ranker, to be queried at once, and the best `max_count` rows and their weights."""
        ranker, mask = self._ranker, self._build_candidate_mask(constraints, False)
        self._prepare_terms(ranker, constraints, mask)
        return ranker, *ranker.rank_hosts(mask, max_count)

    def rank_rows(self, constraints: HostConstraints, rows: Rows) -> Ranker:
        """Return a ranker that treats exactly `rows` as valid."""
        ranker, mask = Ranker(self._hosts, (), self._terms), np.zeros(self._hosts.size, bool)
        mask[rows] = True
        self._prepare_terms(ranker, constraints, mask)
        ranker.rank_hosts(mask, 0)
        return ranker

    def weigh_rows(self, constraints: HostConstraints, rows: Rows) -> Column:
        """Return the weights of `rows` as if exactly those hosts were valid."""
        return self.rank_rows(constraints, rows).compute_weights()[rows]

    def _list_dynamic_filters(self) -> list[Filter]:
        return [*self._minimum_filters, *self._costly_filters, *self._mask_filters]

    def _build_candidate_mask(self, constraints: HostConstraints, defers_filters: bool) -> Mask:
        """Return a mask from which the kernel can determine the valid hosts."""
        filters = (*constraints.filters, *self._mask_filters)
        if (
            self._needs_valid_rows
            or (self._costly_filters and not defers_filters)
            or not all(host_filter.is_columnar for host_filter in filters)
        ):
            return self._build_valid_mask(constraints)
        for refresh in self._refresh_functions:
            refresh()
        for host_filter in self._costly_filters:
            assert host_filter.cache
            host_filter.cache.invalidate_dirty_rows()
        mask = self.get_static_mask()
        for host_filter in filters:
            mask = mask & host_filter.passes(ALL_ROWS)
        return mask

    def _build_valid_mask(self, constraints: HostConstraints) -> Mask:
        mask, filters = self.get_static_mask().copy(), (*constraints.filters, *self._list_dynamic_filters())
        for host_filter in sorted(filters, key=lambda item: not (item.is_columnar or item.minimum)):
            if host_filter.is_columnar or host_filter.minimum:
                mask &= host_filter.passes(ALL_ROWS)
            elif cache := host_filter.cache:
                cache.compute_rows(cache.find_missing_rows(mask), host_filter.passes)
                mask &= cache.values
            elif len(rows := mask.nonzero()[0]):
                mask[rows] = host_filter.passes(rows)
        return mask

    def _check_costly_filters(self, rows: list[int]) -> bool:
        """Cache the results of the costly filters for `rows`, and return whether all of them pass."""
        if all(
            host_filter.cache and host_filter.cache.has_all_passed(rows)
            for host_filter in self._costly_filters
        ):
            return True
        unique_rows = np.array(list(set(rows)), np.intp)
        return len(apply_filters(unique_rows, self._costly_filters)) == len(unique_rows)

    def _prepare_terms(self, ranker: Ranker, constraints: HostConstraints, mask: Mask) -> None:
        """Compute the raw values that the kernel cannot, for the hosts in `mask`."""
        for index, raw_weights, cache in self._computed_terms:
            if not raw_weights.is_host_local:
                cache.clear()
                ranker.invalidate_term(index)
            elif (refresh := raw_weights.refresh) and self._terms[index].is_refreshed_by_caller:
                cache.set_version(version := refresh())
                ranker.set_term_version(index, version)
            assert callable(raw_weights.values)
            cache.fill_mask(mask, raw_weights.values)
        members, term = constraints.members, None
        if members and not members.is_hard:
            weigher = SOFT_WEIGHERS[members.group.policy]
            if weigher.name in self.context.multipliers:
                term = self._build_term(weigher, build_group_weights(self.context, members))
        ranker.set_extra_term(term)

    def _build_term(self, weigher: Weigher, raw_weights: RawWeights) -> WeigherTerm:
        context, operands = self.context, raw_weights.values
        if callable(operands):
            cache = (
                RowCache(self._hosts)
                if raw_weights.cache_key is None
                else context.free_capacity.get_row_cache(raw_weights.cache_key)
            )
            self._computed_terms.append((len(self._terms), raw_weights, cache))
            operands = (Operand(cache.values),)
        elif isinstance(operands, np.ndarray):
            operands = (Operand(operands),)
        if raw_weights.pool_operand:
            operands = (*operands, raw_weights.pool_operand)
        is_refreshed_here = (
            callable(raw_weights.values) and raw_weights.is_host_local and not raw_weights.pool_operand
        )
        # Nova does not weigh a single host.
        min_host_count = 2 if weigher.nova_class and context.uses_nova_scoring else 1
        return WeigherTerm(
            weigher,
            raw_weights,
            operands,
            context.multipliers[weigher.name],
            min_host_count,
            is_refreshed_here,
        )
