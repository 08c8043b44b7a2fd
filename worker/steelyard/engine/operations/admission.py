"""Finds hosts for the instances of a request that names a reservation or may preempt."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from random import Random

import numpy as np
from msgspec.structs import replace

from steelyard.engine.operations.overlaps import (
    compute_claim_usage,
    compute_victim_usage,
    list_remaining_victims,
)
from steelyard.engine.rules.base import Filter, apply_filters
from steelyard.engine.scheduling.candidates import Candidate, CostBounds, Victim, find_best_candidates
from steelyard.engine.scheduling.pipeline import HostConstraints, Pipeline
from steelyard.engine.scheduling.preemption import compute_cost_bounds, get_class_amount, select_victims
from steelyard.engine.scheduling.ranking import Ranker
from steelyard.engine.scheduling.reserved_capacity import ReservedCapacity
from steelyard.engine.scheduling.selection import SelectionResult
from steelyard.engine.state.columns import Rows
from steelyard.engine.state.records import INSTANCE, RESERVATION, HostAllocation, Instance
from steelyard.engine.state.transaction import Transaction
from steelyard.engine.state.usage import Counters, add_usage, compute_excess_usage
from steelyard.messages.errors import Forbidden, NotFound
from steelyard.messages.placing import Ask, SelectDestinations


def check_reservation(transaction: Transaction, request: SelectDestinations, ask: Ask) -> None:
    """Raise NotFound or Forbidden unless an instance with `ask` may use the request's reservation."""
    name = request.reservation or ""
    transaction.guard_version(RESERVATION.prefix + name)
    reservation = transaction.fleet.admission.reservations.get(name)
    if reservation is None:
        raise NotFound(f"no reservation is named {name!r}")
    if reservation.ask.project is None and not request.move:
        raise Forbidden(f"reservation {name} has no project, so it serves only moves")
    if reservation.ask.project not in (None, ask.project):
        raise Forbidden(f"reservation {name} belongs to another project")


class CandidateSearch:
    """The search for one instance. Every verdict comes from the ordinary filters, under a usage override."""

    # Of the last search that found a host.
    ranker: Ranker

    def __init__(
        self,
        transaction: Transaction,
        request: SelectDestinations,
        ask: Ask,
        pipeline: Pipeline,
        constraints: HostConstraints,
        rebuild_constraints: Callable[[], HostConstraints],
        source: HostAllocation | None,
    ) -> None:
        """`rebuild_constraints` reads the group's members again. `source` is set in a move."""
        self._transaction, self._fleet, self._request, self._ask = (
            transaction,
            transaction.fleet,
            request,
            ask,
        )
        self._pipeline, self._constraints, self._rebuild_constraints = (
            pipeline,
            constraints,
            rebuild_constraints,
        )
        self._priority_limit = (ask.priority or 0) if ask.preemptible else math.inf
        self._reserved = (
            ReservedCapacity(self._fleet, request.reservation, ask, pipeline.context.resources, source)
            if request.reservation
            else None
        )

    def find_reserved_hosts(
        self, max_count: int, rng: Random, open_rows: dict[Pipeline, Rows]
    ) -> list[Candidate]:
        """Return up to `max_count` hosts, best first, on which the reservation serves the instance.

        `open_rows` caches, for the instances of one request, the hosts that have not failed yet.
        """
        reserved, failed_rows = self._reserved, []
        assert reserved is not None
        if (rows := open_rows.get(self._pipeline)) is None:
            rows = np.array(
                [row for row in self._list_reserved_rows().tolist() if reserved.covers_resources(row)],
                np.intp,
            )

        def evaluate_host(row: int, weight: float) -> Candidate | None:
            if (candidate := self._build_candidate(row, weight, [], {})) is None:
                failed_rows.append(row)
            return candidate

        candidates = self._search_hosts(_build_trivial_bounds(rows), evaluate_host, max_count, rng)
        if not self._request.move:
            open_rows[self._pipeline] = rows[~np.isin(rows, failed_rows)] if failed_rows else rows
        return candidates

    def build_result(self, candidates: Sequence[Candidate]) -> SelectionResult:
        """Return the selection of the first of `candidates`. The others in its cell are its alternates."""
        rows, cells = [candidate.row for candidate in candidates], self._fleet.hosts.cell
        alternate_rows = [row for row in rows[1:] if cells[row] == cells[rows[0]]]
        return SelectionResult(
            candidates[0].weight, rows, self.ranker.compute_scores(rows[:3]), alternate_rows
        )

    def find_preemptions(
        self, own_preemptions: dict[int, str], max_count: int, rng: Random
    ) -> list[Candidate]:
        """Return up to `max_count` hosts with their victims, best first.

        `own_preemptions` has the ids, by row, of this request's preemptions, whose victims may be shared.
        """
        if self._reserved:
            bounds = _build_trivial_bounds(self._list_reserved_rows())
        else:
            bounds = compute_cost_bounds(self._pipeline, self._constraints, self._priority_limit)
            if own_preemptions:
                # The latest host may have capacity left by its victims. On the others that was tried already.
                latest_row = next(reversed(own_preemptions))
                is_other = bounds.rows != latest_row
                bounds = CostBounds(
                    np.append(bounds.rows[is_other], latest_row),
                    np.append(bounds.priorities[is_other], -math.inf),
                    np.append(bounds.counts[is_other], 0.0),
                )
        return self._search_hosts(
            bounds,
            lambda row, weight: self._evaluate_preemption(row, weight, own_preemptions.get(row)),
            max_count,
            rng,
        )

    def add_reservation_filter(self) -> HostConstraints:
        """Return the constraints for reporting rejections. Hosts that fail a more specific rule pass it."""
        if self._reserved is None:
            return self._constraints
        is_reported_later = np.zeros(self._fleet.hosts.size, bool)
        is_reported_later[self._reserved.list_rows()] = True
        is_reported_later[self._list_reserved_rows()] = False
        name = self._reserved.name
        reservation_filter = Filter(
            "reservation",
            is_reported_later.__getitem__,
            f"lack unused capacity for it in reservation {name}",
            name=name,
        )
        return self._constraints._replace(filters=[*self._constraints.filters, reservation_filter])

    def _list_reserved_rows(self) -> Rows:
        """Return the hosts with blocks that pass the filters on which usage has no bearing."""
        assert self._reserved is not None
        rows = self._reserved.list_rows()
        filters = [host_filter for host_filter in self._constraints.filters if host_filter.kind == "named"]
        return apply_filters(rows[self._pipeline.get_static_mask()[rows]], filters)

    def _search_hosts(
        self,
        bounds: CostBounds,
        evaluate_host: Callable[[int, float], Candidate | None],
        max_count: int,
        rng: Random,
    ) -> list[Candidate]:
        if not len(bounds.rows):
            return []
        self.ranker = self._pipeline.rank_rows(self._constraints, bounds.rows)
        weights = self.ranker.compute_weights().take(bounds.rows)
        return find_best_candidates(bounds, weights, evaluate_host, max_count, rng)

    def _evaluate_preemption(self, row: int, weight: float, preemption_id: str | None) -> Candidate | None:
        surplus: Counters = {}
        shared_victims: Sequence[str] = ()
        if preemption_id:
            surplus = self._compute_surplus(preemption_id)
            shared_victims = self._fleet.admission.preemptions[preemption_id].victims
            if candidate := self._build_candidate(row, weight, [], surplus, shared_victims):
                return candidate
        deficits = {} if self._reserved or surplus else self._compute_deficits(row)
        victims = select_victims(
            self._list_victims(row, deficits),
            deficits,
            lambda selected: (
                self._build_candidate(row, weight, selected, surplus, shared_victims) is not None
            ),
        )
        if victims is None:
            return None
        return Candidate(row, weight, self._build_override(row, _sum_usage(victims, surplus)), victims, True)

    def _build_candidate(
        self,
        row: int,
        weight: float,
        victims: Sequence[Victim],
        surplus: Counters,
        shared_victims: Sequence[str] = (),
    ) -> Candidate | None:
        """Return the candidate if `row` passes the filters without `victims` and the usage in `surplus`.

        `shared_victims` are the ids of the request's earlier victims on `row`, which free `surplus`.
        """
        transaction, released = self._transaction, _sum_usage(victims, surplus)
        transaction.check_deadline()
        if self._reserved and not self._reserved.covers_resources(row, released):
            return None
        constraints, savepoint = self._constraints, None
        if self._ask.group and (
            peers := {
                name: instance
                for name in (*shared_victims, *(victim.name for victim in victims))
                if (instance := self._fleet.get_record(INSTANCE, name)) and self._is_anti_affine(instance)
            }
        ):
            savepoint = transaction.create_savepoint()
            for name, instance in peers.items():
                transaction.write_record(INSTANCE, name, replace(instance, group=None))
            constraints = self._rebuild_constraints()
        override = self._build_override(row, released)
        with transaction.override_usage(override):
            is_valid = len(self._pipeline.filter_hosts(constraints, np.array([row], np.intp))) > 0
        if savepoint:
            transaction.rollback_to(savepoint)
            self._constraints = self._rebuild_constraints()
        return (
            Candidate(row, weight, override, list(victims), bool(victims or shared_victims))
            if is_valid
            else None
        )

    def _build_override(self, row: int, released: Counters) -> Counters:
        if self._reserved:
            return self._reserved.build_override(row, released)
        override: Counters = {}
        add_usage(override, released, -1)
        return override

    def _compute_surplus(self, preemption_id: str) -> Counters:
        """Return what the victims of a preemption free beyond the needs of its claims."""
        preemption = self._fleet.admission.preemptions[preemption_id]
        return compute_excess_usage(
            preemption.victim_usage, compute_claim_usage(self._fleet, preemption), preemption.host
        )

    def _compute_deficits(self, row: int) -> dict[str, float]:
        """Return the amounts by class that `row` lacks at least. A move may hold some of them already."""
        context, rows = self._pipeline.context, np.array([row], np.intp)
        return {
            name: deficit
            for name, amount in context.resources.items()
            if not (
                context.move_source and (context.move_source.row == row or context.move_source.pool_usage)
            )
            and (deficit := amount - context.free_capacity.build_free_reader(name)(rows).item()) > 0
        }

    def _list_victims(self, row: int, deficits: dict[str, float]) -> list[Victim]:
        """Return the instances on `row` that the request may preempt, in order of preference."""
        fleet, victims = self._fleet, []
        for name, instance in fleet.list_host_instances(row):
            if (
                instance.priority is not None
                and instance.priority < self._priority_limit
                and instance.destination is None
                and instance.allocations[0].host == fleet.hosts.keys[row]
                and instance.allocations[0].reservation == self._request.reservation
                and name not in fleet.admission.preemption_id_by_victim
                and name not in self._request.instances
                # Until its own victims are gone, its capacity is still theirs.
                and not (
                    name in fleet.admission.preemption_id_by_claim and list_remaining_victims(fleet, name)
                )
            ):
                victims.append(
                    Victim(name, instance, instance.priority, compute_victim_usage(fleet, instance))
                )
        slot_counts: Counter[str] = Counter()
        if self._ask.devices or self._ask.init_devices:
            slot_counts.update(
                {usage.device.id: usage.used.slots for usage in fleet.hosts.devices.get_host_devices(row)}
            )
        requested = deficits or self._pipeline.context.resources

        def get_preference(victim: Victim) -> tuple[object, ...]:
            """Group peers, then whole devices that few share, then the largest part of the deficits."""
            devices = [
                (slot_counts[use.id], use.id) for use in victim.instance.allocations[0].devices if slot_counts
            ]
            fractions = [get_class_amount(victim, name) / amount for name, amount in requested.items()]
            coverage = sum([min(fraction, 1.0) for fraction in fractions])
            return (
                not self._is_anti_affine(victim.instance),
                min(devices, default=(math.inf, "")),
                -coverage,
                victim.priority,
                sum(fractions),
            )

        return sorted(victims, key=get_preference)

    def _is_anti_affine(self, instance: Instance) -> bool:
        group = self._ask.group
        return (
            group is not None
            and group.policy == "anti-affinity"
            and (instance.project, instance.group) == (self._ask.project, group.name)
        )


def _build_trivial_bounds(rows: Rows) -> CostBounds:
    return CostBounds(rows, np.full(len(rows), -math.inf), np.zeros(len(rows)))


def _sum_usage(victims: Sequence[Victim], usage: Counters) -> Counters:
    total: Counters = {}
    for addend in (usage, *[victim.usage for victim in victims]):
        add_usage(total, addend, 1)
    return total
