"""Filtering and weighing for hosts whose usage another system owns. Nothing is claimed."""

from collections import Counter, OrderedDict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple, Protocol

import numpy as np

from steelyard.engine.operations.reports import build_host_spec
from steelyard.engine.rules.base import Filter
from steelyard.engine.rules.context import MoveSource, drop_zero_amounts
from steelyard.engine.rules.groups import GroupMembers
from steelyard.engine.scheduling.pipeline import HostConstraints, Pipeline
from steelyard.engine.scheduling.ranking import WeigherTerm
from steelyard.engine.scheduling.rejections import collect_rejections
from steelyard.engine.scheduling.request_cache import RequestCache
from steelyard.engine.state.columns import Column, Mask, Operand, Rows
from steelyard.engine.state.records import (
    EXTERNAL_USAGE,
    HOST,
    HOST_STATUS,
    Host,
    HostStatus,
)
from steelyard.engine.state.request_histogram import InstanceSize
from steelyard.engine.state.row_cache import RowCache
from steelyard.engine.state.transaction import Transaction
from steelyard.engine.state.usage import INSTANCES, IO_OPS
from steelyard.engine.weighers.base import RawWeights, Weigher
from steelyard.messages.base import normalize_host_name
from steelyard.messages.placing import Ask, Group, GroupPolicy
from steelyard.messages.rejections import Rejection
from steelyard.messages.reports import HostReport

_MAX_PREDICATE_CACHE_BYTES: Final = 32 * 1024 * 1024
# External instances have no records, so `defrag` learns their sizes from this many recent selections.
_RECENT_SIZE_COUNT: Final = 4_096


class HostPredicate(Protocol):
    """A caller's hard rule. It must be hashable: its verdict on a host is cached until the host changes."""

    @property
    def name(self) -> str: ...

    def accepts_host(self, host: Any, /) -> bool:
        """`host` is the `handle` that was given to `set_external_host`."""
        ...


class ExternalWeigher(NamedTuple):
    """A caller's weigher, scaled from the minimum. Hosts absent from `raw_values` have the raw value 0."""

    name: str
    raw_values: Mapping[str, float]
    multiplier: float
    multiplier_by_host: Mapping[str, float]


@dataclass
class SelectionConstraints:
    """What one selection adds to its ask. Hosts are named by their lowercase names."""

    predicates: Sequence[HostPredicate] = ()
    # None allows every host.
    allowed_hosts: Collection[str] | None = None
    excluded_hosts: Collection[str] = ()
    # The cell that `cross_cell_move` prefers.
    preferred_cell: str | None = None
    # A soft group policy, and the members on each host.
    soft_policy: GroupPolicy | None = None
    member_counts: Mapping[str, int] = field(default_factory=dict)
    weighers: list[ExternalWeigher] = field(default_factory=list)

    def add_weigher(
        self,
        name: str,
        raw_values: Mapping[str, float],
        multiplier: float,
        multiplier_by_host: Mapping[str, float],
    ) -> None:
        self.weighers.append(ExternalWeigher(name, raw_values, multiplier, multiplier_by_host))


@dataclass
class HostRanking:
    """The result of `select_hosts`. Hosts are given as their handles."""

    best_host: Any
    # By row; -inf for invalid hosts.
    _weights: Column
    _handle_by_row: Mapping[int, Any]

    def iter_hosts(self) -> Iterator[Any]:
        """Yield every valid host that still exists, best first."""
        rows = np.flatnonzero(self._weights > -np.inf)
        while len(rows):
            # Callers usually stop early, so sort the best sixteenth at a time.
            weights, batch_size = self._weights[rows], min(len(self._weights) // 16 + 16, len(rows))
            is_in_batch = weights >= np.partition(weights, -batch_size)[-batch_size]
            batch = rows[is_in_batch][np.argsort(-weights[is_in_batch], kind="stable")]
            yield from filter(None, map(self._handle_by_row.get, batch.tolist()))
            rows = rows[~is_in_batch]


class ExternalHosts:
    """Implements the methods of `Engine` that have the same names."""

    def __init__(self, request_cache: RequestCache) -> None:
        self._request_cache, self._fleet = request_cache, request_cache.fleet
        self._handle_by_row: dict[int, Any] = {}
        self._predicate_cache: OrderedDict[HostPredicate, RowCache] = OrderedDict()
        self._recent_sizes: deque[InstanceSize] = deque()

    def set_host(
        self, transaction: Transaction, report: HostReport, handle: Any, instance_count: int, io_ops: int
    ) -> None:
        key, now = normalize_host_name(report.name), self._fleet.now
        status = HostStatus(
            now,
            metrics=report.metrics,
            reported_failure_count=report.failed_builds,
            reported_failures_increased_at=now,
        )
        transaction.write_record(HOST, key, Host(report.name, True, build_host_spec(report)))
        transaction.write_record(HOST_STATUS, key, status)
        transaction.write_record(EXTERNAL_USAGE, key, {INSTANCES: instance_count, IO_OPS: io_ops})
        self._handle_by_row[self._fleet.hosts.row_by_key[key]] = handle

    def remove_host(self, transaction: Transaction, name: str) -> None:
        key = normalize_host_name(name)
        del self._handle_by_row[self._fleet.hosts.row_by_key[key]]
        transaction.write_record(EXTERNAL_USAGE, key, None)
        transaction.write_record(HOST_STATUS, key, None)
        transaction.write_record(HOST, key, None)

    def select_hosts(self, ask: Ask, constraints: SelectionConstraints) -> HostRanking | None:
        terms = list(map(self._build_term, constraints.weighers))
        result = self._compile_pipeline(ask, constraints).select_with_weights(
            self._build_constraints(constraints), self._request_cache.rng, terms
        )
        self._record_size(ask)
        return HostRanking(self._handle_by_row[result[0]], result[1], self._handle_by_row) if result else None

    def filter_hosts(self, ask: Ask, constraints: SelectionConstraints) -> list[Any]:
        rows = self._compile_pipeline(ask, constraints).filter_hosts(self._build_constraints(constraints))
        return [self._handle_by_row[row] for row in rows.tolist()]

    def list_rejections(self, ask: Ask, constraints: SelectionConstraints) -> list[Rejection]:
        pipeline = self._compile_pipeline(ask, constraints)
        return collect_rejections(pipeline, self._build_constraints(constraints))

    def _record_size(self, ask: Ask) -> None:
        if histogram := self._fleet.size_histogram:
            self._recent_sizes.append(
                InstanceSize(tuple(sorted(drop_zero_amounts(ask.resources or {}).items())))
            )
            histogram.count_instance(self._recent_sizes[-1], 1)
            if len(self._recent_sizes) > _RECENT_SIZE_COUNT:
                histogram.count_instance(self._recent_sizes.popleft(), -1)

    def _compile_pipeline(self, ask: Ask, constraints: SelectionConstraints) -> Pipeline:
        cell = constraints.preferred_cell
        move_source = MoveSource(cell, True, (), Counter(), None, {}) if cell else None
        return self._request_cache.compile_request(ask, 1, move_source).pipeline

    def _build_constraints(self, constraints: SelectionConstraints) -> HostConstraints:
        hosts, filters, members = self._fleet.hosts, [], None
        if constraints.allowed_hosts is not None:
            mask = hosts.build_mask(constraints.allowed_hosts)
            filters.append(
                Filter("named", mask.__getitem__, "are not among the hosts open to it", is_columnar=True)
            )
        if constraints.excluded_hosts:
            mask = ~hosts.build_mask(constraints.excluded_hosts)
            filters.append(Filter("named", mask.__getitem__, "are barred to it", is_columnar=True))
        filters += map(self._build_filter, constraints.predicates)
        if constraints.soft_policy is not None:
            counts = {hosts.row_by_key[host]: count for host, count in constraints.member_counts.items()}
            members = GroupMembers(self._fleet, Group("group", constraints.soft_policy), counts)
        return HostConstraints(filters, members)

    def _build_term(self, weigher: ExternalWeigher) -> WeigherTerm:
        values = self._build_column(weigher.raw_values, 0.0)
        return WeigherTerm(
            Weigher(weigher.name, weigher.multiplier, lambda _: RawWeights(values)),
            RawWeights(values),
            [Operand(values, 1.0)],
            self._build_column(weigher.multiplier_by_host, weigher.multiplier),
        )

    def _build_column(self, values_by_host: Mapping[str, float], default: float) -> Column:
        hosts = self._fleet.hosts
        column = np.full(hosts.size, default, float)
        for key, value in values_by_host.items():
            if (row := hosts.row_by_key.get(key)) is not None:
                column[row] = value
        return column

    def _build_filter(self, predicate: HostPredicate) -> Filter:
        """The result of `predicate` is cached for each host until that host changes."""
        hosts = self._fleet.hosts
        cache = self._predicate_cache[predicate] = self._predicate_cache.get(predicate) or RowCache(
            hosts, True
        )
        self._predicate_cache.move_to_end(predicate)
        while len(self._predicate_cache) * (2_000 + 2 * hosts.size) > _MAX_PREDICATE_CACHE_BYTES:
            self._predicate_cache.popitem(last=False)

        def evaluate_rows(rows: Rows) -> Mask:
            return np.array([predicate.accepts_host(self._handle_by_row[row]) for row in rows.tolist()], bool)

        return Filter(
            "plugin",
            evaluate_rows,
            f"fail {predicate.name}",
            name=predicate.name,
            is_costly=True,
            cache=cache,
        )
