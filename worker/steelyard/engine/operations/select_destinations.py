"""`select_destinations`: instances are placed one after another, and all are placed or none is."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
from msgspec.structs import replace

from steelyard.engine.operations import history_events as events
from steelyard.engine.operations.admission import CandidateSearch, check_reservation
from steelyard.engine.operations.affinity import AffinityScopeSearch
from steelyard.engine.operations.claims import build_no_host_error, build_selection, create_claim
from steelyard.engine.operations.consistency import check_awaited_hosts, find_scope_change
from steelyard.engine.operations.idempotency import find_existing_allocation
from steelyard.engine.operations.instances import remove_host_allocation, write_instance
from steelyard.engine.operations.moves import build_move_ask, exclude_part_usage
from steelyard.engine.operations.overlaps import list_remaining_victims
from steelyard.engine.operations.preemption_log import PreemptionLog
from steelyard.engine.operations.quotas import check_quota
from steelyard.engine.resources.pools import PoolAllocator
from steelyard.engine.scheduling import constraints
from steelyard.engine.scheduling.candidates import Candidate
from steelyard.engine.scheduling.first_choice import FIRST_CHOICE
from steelyard.engine.scheduling.pipeline import HostConstraints, Pipeline
from steelyard.engine.scheduling.request_cache import CompiledRequest, RequestCache
from steelyard.engine.scheduling.selection import SelectionResult
from steelyard.engine.state.columns import Rows
from steelyard.engine.state.records import INSTANCE, HostAllocation, Instance
from steelyard.engine.state.transaction import Transaction
from steelyard.messages import limits
from steelyard.messages.base import normalize_host_name
from steelyard.messages.errors import InvalidRequest, NotFound, NoValidHost, QuotaExceeded
from steelyard.messages.history import Outcome
from steelyard.messages.placing import SelectDestinations, Selection, Selections

_MAX_REASON_LENGTH = 1_000
_NULL_CONTEXT: AbstractContextManager[None] = nullcontext()
# The instances that need a host, last first, each with its record if it has one.
PendingInstances = list[tuple[str, Instance | None]]


def select_destinations(
    request_cache: RequestCache, transaction: Transaction, request: SelectDestinations
) -> Selections:
    attempt = PlacementAttempt(request_cache, transaction, request)
    while True:
        try:
            selections = attempt.place_instances()
        except (NoValidHost, QuotaExceeded) as error:
            transaction.roll_back()
            if isinstance(error, NoValidHost) and attempt.prepare_retry():
                continue
            if not request.dry_run:
                ask, reason = attempt.compiled_request.encoded_ask, str(error)[:_MAX_REASON_LENGTH]
                transaction.events += [
                    events.build_refused_event(transaction.fleet, name, ask, reason)
                    for name in request.instances
                ]
            raise
        if request.dry_run:
            transaction.roll_back()
        else:
            transaction.events += attempt.events
            transaction.claim_count = attempt.placed_count
        return Selections(selections)


class PlacementAttempt:
    """The state of one request. `compiled_request` is that of the current instance."""

    compiled_request: CompiledRequest
    events: list[events.Event]

    def __init__(
        self,
        request_cache: RequestCache,
        transaction: Transaction,
        request: SelectDestinations,
        *,
        is_simulation: bool = False,
    ) -> None:
        """A simulation places new instances until one fails, so nothing is checked for all at once."""
        self._request_cache, self._fleet = request_cache, request_cache.fleet
        self._transaction, self._request, self._is_simulation = transaction, request, is_simulation
        self.rng = request_cache.rng
        self.placed_count = self._max_placed_count = 0
        self.checks_quota_first = not is_simulation
        self.scope_search: AffinityScopeSearch | None = None
        self._named_host_constraints = constraints.build_named_host_constraints(self._fleet.hosts, request)
        # An affinity group is first tried whole without preemption.
        self._is_preemption_deferred = request.preempt and not is_simulation
        self._preemption_log: PreemptionLog | None = None
        self._open_reserved_rows: dict[Pipeline, Rows] = {}

    def place_instances(self) -> list[Selection]:
        selections_by_name: dict[str, Selection] = {}
        self._reset_progress()
        fleet, request, pending = self._fleet, self._request, self.partition_instances(selections_by_name)
        if request.group and pending and not request.move and (error := find_scope_change(fleet, request)):
            raise error
        while pending:
            instance_selection = self._place_next_instance(pending)
            selections_by_name[pending.pop()[0]] = instance_selection
            self.placed_count += 1
            if pending:
                if self.placed_count > self._max_placed_count:
                    self._max_placed_count = self.placed_count
                    fleet.deadline.add_instance_allowance()
                self._transaction.check_deadline()
        if self._preemption_log:
            self.events += self._preemption_log.finish_request()
        if fleet.admission.preemptions:
            for name, selection in selections_by_name.items():
                selection.preempted = tuple(list_remaining_victims(fleet, name))
        return [selections_by_name[name] for name in request.instances]

    def _reset_progress(self) -> None:
        """Not inlined: mypyc would take `_preemption_log` to stay None for the rest of the caller."""
        self.events, self.placed_count, self._preemption_log = [], 0, None
        self._open_reserved_rows.clear()

    def prepare_retry(self) -> bool:
        """After NoValidHost, return whether another attempt might succeed."""
        if self.placed_count:
            self._transaction.check_deadline()
            if self.scope_search and self.scope_search.prepare_retry(self.compiled_request.ask):
                return True
        if self.scope_search and self._is_preemption_deferred:
            self._is_preemption_deferred, self.scope_search = False, None
            return True
        # With overlapping pools, ties affect how many instances fit. `capacity` counts on this order.
        has_pools = self.compiled_request.pipeline.context.get_allocator(PoolAllocator)
        if self.rng is FIRST_CHOICE or not has_pools or not self.placed_count:
            return False
        self.rng = FIRST_CHOICE
        return True

    def partition_instances(self, selections_by_name: dict[str, Selection] | None) -> PendingInstances:
        """Return the instances that need a host; add the others to `selections_by_name`.

        Claims on ignored hosts are removed. With None, as for `explain`, every instance needs a host.
        """
        if self._is_simulation:
            return [(name, None) for name in reversed(self._request.instances)]
        fleet, request, pending = self._fleet, self._request, []
        ignored_hosts = set(map(normalize_host_name, request.ignore_hosts)) if request.ignore_hosts else ()
        for name in request.instances:
            instance = remaining_record = self._transaction.read_record(INSTANCE, name)
            if instance and instance.allocations:
                if selections_by_name is not None and (
                    allocation := find_existing_allocation(fleet, name, instance, request, ignored_hosts)
                ):
                    selections_by_name[name] = build_selection(fleet, name, allocation, 0.0, [])
                    continue
                if request.move:
                    remaining_record = replace(instance, destination=None)
                elif not instance.destination:
                    remaining_record = remove_host_allocation(instance, instance.allocations[0].host)
                if remaining_record != instance:
                    write_instance(self._request_cache, self._transaction, name, instance, remaining_record)
            elif request.move:
                raise NotFound(f"instance {name} has no host to move from")
            pending.append((name, remaining_record))
        pending.reverse()
        return pending

    def prepare_next_instance(self, pending: PendingInstances) -> HostConstraints:
        """Set `compiled_request` for the next instance, and return its constraints."""
        request_cache, request, host_constraints = (
            self._request_cache,
            self._request,
            self._named_host_constraints,
        )
        if request.move and (instance := pending[-1][1]):
            ask, move_source = build_move_ask(self._fleet, instance, request)
            self.compiled_request = request_cache.compile_request(ask, len(request.instances), move_source)
            if not request.allow_same_host:
                host_constraints = constraints.exclude_source_host(
                    self._fleet.hosts,
                    host_constraints,
                    self._fleet.hosts.row_by_key[instance.allocations[0].host],
                )
        else:
            self.compiled_request = request_cache.compile_request(request, len(request.instances))
        ask_bytes = len(self.compiled_request.encoded_ask)
        if ask_bytes * len(request.instances) > limits.ASK_BYTES_PER_REQUEST:
            raise InvalidRequest(
                f"instances: {len(request.instances):,} instances x {ask_bytes:,} bytes of labels, traits "
                f"and entries exceeds the limit of {limits.ASK_BYTES_PER_REQUEST:,} bytes"
            )
        if request.reservation:
            check_reservation(self._transaction, request, self.compiled_request.ask)
        if not self.compiled_request.ask.group:
            return host_constraints
        moving_instances = self._list_moving_group_members(pending)
        host_constraints = constraints.add_group_constraints(
            request_cache, self.compiled_request, host_constraints, moving_instances
        )
        member_count = len(moving_instances or pending)
        if (
            host_constraints.members is None
            or not host_constraints.members.is_scope_undecided
            or member_count == 1
        ):
            return host_constraints
        self.scope_search = self.scope_search or AffinityScopeSearch()
        if (
            request.reservation
            or (request.preempt and not self._is_preemption_deferred)
            or self._is_simulation
        ):
            return self.scope_search.exclude_failed_scopes(self.compiled_request.ask, host_constraints)
        return self.scope_search.limit_to_feasible_scopes(
            request_cache, self.compiled_request, host_constraints, request, member_count, moving_instances
        )

    def exclude_instance_parts(self, instance: Instance | None) -> AbstractContextManager[None]:
        if (
            instance
            and self._request.move
            and self._request.allow_same_host
            and (instance.allocations[0].devices or self._fleet.hosts.numa.topologies)
        ):
            return exclude_part_usage(self._fleet, instance.allocations[0], self._request.reservation)
        return _NULL_CONTEXT

    def search_candidates(
        self,
        pending: PendingInstances,
        host_constraints: HostConstraints,
        reserved_count: int,
        preemption_count: int,
    ) -> tuple[CandidateSearch, list[Candidate]]:
        """Return up to `reserved_count` reserved hosts, or else up to `preemption_count` with victims."""
        request, (ask, _, pipeline), old = self._request, self.compiled_request, pending[-1][1]
        search = CandidateSearch(
            self._transaction,
            request,
            ask,
            pipeline,
            host_constraints,
            lambda: self.prepare_next_instance(pending),
            old.allocations[0] if old and request.move and request.allow_same_host else None,
        )
        candidates = (
            search.find_reserved_hosts(reserved_count, self.rng, self._open_reserved_rows)
            if request.reservation
            else []
        )
        if (
            not candidates
            and request.preempt
            and not (self.scope_search and self._is_preemption_deferred)
            # An instance is the claim of one preemption at a time.
            and not list_remaining_victims(self._fleet, pending[-1][0])
        ):
            own_preemptions = self._preemption_log.id_by_row if self._preemption_log else {}
            candidates = search.find_preemptions(own_preemptions, preemption_count, self.rng)
        return search, candidates

    def _check_quota_in_advance(self, pending: PendingInstances) -> None:
        """Refuse a request that is over its quota at its first instance, and before NoValidHost."""
        if (
            self._fleet.quota_limits
            and self.checks_quota_first
            and not (self._request.move or self.placed_count)
        ):
            check_quota(self._transaction, self.compiled_request.ask, len(pending))

    def _claim_candidate(
        self, pending: PendingInstances, host_constraints: HostConstraints
    ) -> tuple[SelectionResult, HostAllocation, Candidate]:
        """Claim a host through the reservation or by preemption, or raise the error for no valid host."""
        request, pipeline = self._request, self.compiled_request.pipeline
        candidates: list[Candidate] = []
        if request.reservation or request.preempt:
            search, candidates = self.search_candidates(
                pending, host_constraints, self._fleet.config.scheduler.max_attempts, 1
            )
            if not candidates:
                host_constraints = search.add_reservation_filter()
        if not candidates:
            name = pending[-1][0]
            error = build_no_host_error(
                pipeline, host_constraints, f" instance {name}" if len(request.instances) > 1 else ""
            )
            error.data["instance"] = name
            raise error
        result = search.build_result(candidates)
        with self._transaction.override_usage(candidates[0].override):
            allocation = create_claim(self._transaction, pipeline.context, result.row)
        allocation.reservation = request.reservation
        return result, allocation, candidates[0]

    def _list_moving_group_members(self, pending: PendingInstances) -> Sequence[Instance]:
        """Return the current instance, if it moves, and the members of its group that move after it."""
        request, ask = self._request, self.compiled_request.ask
        return [
            instance
            for _, instance in (reversed(pending) if request.move else ())
            if instance
            and (request.project or instance.project) == ask.project
            and (request.group or instance.group == (ask.group and ask.group.name))
        ]

    def _place_next_instance(self, pending: PendingInstances) -> Selection:
        fleet, request, (name, old) = self._fleet, self._request, pending[-1]
        with self.exclude_instance_parts(old):
            host_constraints = self.prepare_next_instance(pending)
            ask, encoded_ask, pipeline = self.compiled_request
            if len(pending) > 1:
                self._check_quota_in_advance(pending)
            result = None if request.reservation else pipeline.select_host(host_constraints, self.rng)
            candidate = None
            if result is None:
                self._check_quota_in_advance(pending)
                result, allocation, candidate = self._claim_candidate(pending, host_constraints)
            else:
                allocation = create_claim(self._transaction, pipeline.context, result.row)
        if fleet.awaited_rows:
            check_awaited_hosts(fleet, ask, allocation)
        if (
            self.scope_search
            and host_constraints.members is not None
            and host_constraints.members.is_scope_undecided
        ):
            self.scope_search.record_scope(
                ask, host_constraints.members.get_scopes(np.array([result.row])).item()
            )
        new = Instance((allocation,), encoded_ask, ask.project, ask.group.name if ask.group else None)
        if ask.preemptible:
            new.priority = ask.priority or 0
        if old and any(other.host == allocation.host for other in old.allocations[request.move :]):
            # The host already lists an earlier copy, whose amounts must not replace the claim's.
            allocation.unconfirmed_since = fleet.now
        if old and request.move:
            new.claimed_project = None if request.project else old.claimed_project
            if new.claimed_project is not None:
                ask = replace(ask, project=new.claimed_project)
            new = replace(old, destination=replace(new, group=new.group or old.group))
        elif old:
            new.allocations += tuple(
                other_allocation
                for other_allocation in old.allocations
                if other_allocation.host != allocation.host
            )
        write_instance(self._request_cache, self._transaction, name, old, new, ask.group)
        if fleet.quota_limits:
            check_quota(self._transaction, ask)
        settled_by = None
        if candidate and candidate.is_preemption:
            self._preemption_log = self._preemption_log or PreemptionLog(self._transaction, request)
            self._preemption_log.add_claim(name, candidate)
            settled_by = "preemption"
        outcome: Outcome = "moved" if request.move else "placed"
        self.events.append(events.build_selected_event(fleet, name, outcome, encoded_ask, result, settled_by))
        alternates = [fleet.hosts.names[row] for row in result.alternate_rows]
        return build_selection(fleet, name, allocation, result.weight, alternates)
