"""Records the victims of one request, and spares those that turn out to be unnecessary."""

from msgspec.structs import replace

from steelyard.engine.operations.history_events import Event, build_preempted_event
from steelyard.engine.operations.overlaps import (
    compute_claim_usage,
    compute_overlap,
    replace_victims,
    write_preemption,
)
from steelyard.engine.resources.numa.guards import guard_small_pages
from steelyard.engine.scheduling.candidates import Candidate, Victim
from steelyard.engine.state.numa_counters import TOTAL_SUFFIX
from steelyard.engine.state.numa_topology import compute_small_page_mb
from steelyard.engine.state.records import INSTANCE, Preemption
from steelyard.engine.state.transaction import Transaction
from steelyard.engine.state.usage import Counters, compute_difference
from steelyard.messages.placing import SelectDestinations


class PreemptionLog:
    """The preemptions of one request: one for each host, which its instances there share."""

    def __init__(self, transaction: Transaction, request: SelectDestinations) -> None:
        self._transaction, self._fleet, self._request = transaction, transaction.fleet, request
        # The host of the latest claim is last.
        self.id_by_row: dict[int, str] = {}
        # By victim id: the instance for which it was selected.
        self._victims: dict[str, tuple[Victim, str]] = {}

    def add_claim(self, name: str, candidate: Candidate) -> None:
        """Record the victims of `candidate`. Call it after instance `name` has been written."""
        fleet, row = self._fleet, candidate.row
        for victim in candidate.victims:
            # A new version, so that no other request selects, moves or releases it concurrently.
            self._transaction.write_record(INSTANCE, victim.name, victim.instance)
            self._victims[victim.name] = victim, name
        if row in self.id_by_row:
            self.id_by_row[row] = self.id_by_row.pop(row)
            old = fleet.admission.preemptions[self.id_by_row[row]]
        else:
            self.id_by_row[row] = next(fleet.version_tokens)
            old = Preemption(fleet.hosts.keys[row], self._request.reservation)
        if previous_id := fleet.admission.preemption_id_by_claim.get(name):
            # It preempted for its source, and is moving on.
            previous = fleet.admission.preemptions[previous_id]
            claims = tuple(other for other in previous.claims if other != name)
            write_preemption(self._transaction, previous_id, replace(previous, claims=claims))
        if self._request.move:
            old = replace(old, moving_claims=(*old.moving_claims, name))
        victims = (*old.victims, *(victim.name for victim in candidate.victims))
        write_preemption(
            self._transaction,
            self.id_by_row[row],
            replace_victims(fleet, replace(old, claims=(*old.claims, name)), victims),
        )

    def finish_request(self) -> list[Event]:
        """Spare the victims that later ones made unnecessary, and return the history events of the rest."""
        preemptions, events = self._fleet.admission.preemptions, []
        for preemption_id in self.id_by_row.values():
            for name in preemptions[preemption_id].victims:
                victim, claim_name = self._victims[name]
                if not self._remove_victim_if_unnecessary(preemption_id, victim):
                    events.append(build_preempted_event(self._fleet, name, victim.instance, claim_name))
        return events

    def _remove_victim_if_unnecessary(self, preemption_id: str, victim: Victim) -> bool:
        fleet, preemption = self._fleet, self._fleet.admission.preemptions[preemption_id]
        group = self._request.group
        if (
            len(preemption.claims) == 1
            or len(preemption.victims) == 1
            or (group and victim.instance.group == group.name)
        ):
            return False
        self._transaction.check_deadline()
        claim_usage = compute_claim_usage(fleet, preemption)
        # A claim may need a device to itself, which no amount shows.
        if any(
            name.endswith("#slots") and name in claim_usage[preemption.host]
            for name in victim.usage.get(preemption.host, ())
        ):
            return False
        overlap = compute_overlap(
            fleet, preemption, compute_difference(preemption.victim_usage, victim.usage)
        )
        if not self._guard_extra_usage(preemption, compute_difference(preemption.overlap, overlap)):
            return False
        victims = tuple(name for name in preemption.victims if name != victim.name)
        write_preemption(self._transaction, preemption_id, replace_victims(fleet, preemption, victims))
        return True

    def _guard_extra_usage(self, preemption: Preemption, extra_usage: Counters) -> bool:
        """Return whether `extra_usage` fits on the host or in the blocks of `preemption`. If so, guard it."""
        fleet, transaction, host = self._fleet, self._transaction, preemption.host
        blocks = fleet.admission.get_blocks(preemption.reservation or "", host)
        topology = fleet.hosts.numa.topologies.get(row := fleet.hosts.row_by_key[host])
        node_free = dict(topology.iter_free_counters()) if topology else {}
        host_amounts = extra_usage.get(host, {})
        for owner, amounts in extra_usage.items():
            for name, amount in amounts.items():
                if blocks:
                    free = blocks.unused.get(owner, {}).get(name, 0)
                elif name in node_free:
                    free = node_free[name]
                else:
                    free = transaction.limits.get(owner, {}).get(name, 0) - fleet.get_counter(owner, name)
                if amount > max(free, 0) and not name.endswith("#" + TOTAL_SUFFIX):
                    return False
        small_mb = compute_small_page_mb(host_amounts) if row in fleet.hosts.numa.huge_page_rows else 0
        if blocks:
            return small_mb <= compute_small_page_mb(blocks.unused.get(host, {}))
        if topology and small_mb > 0:
            if small_mb > topology.free_small_mb:
                return False
            guard_small_pages(transaction, host, topology, small_mb)
        for name in node_free.keys() & host_amounts.keys():
            max_increase = node_free[name] - host_amounts[name]
            transaction.guard_counter(host, name, max_increase=max_increase, allow_decrease=True)
        return True
