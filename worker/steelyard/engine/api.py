"""The engine's public surface. Code outside the engine imports only this module."""

from collections.abc import Mapping
from random import Random
from typing import Any

from steelyard.engine.operations import execute_method
from steelyard.engine.operations.external import (
    ExternalHosts,
    HostPredicate,
    HostRanking,
    SelectionConstraints,
)
from steelyard.engine.operations.fleet_identity import create_identity, record_clock_jump
from steelyard.engine.operations.history_events import Event, to_decision, unpack_event
from steelyard.engine.operations.maintenance import run_maintenance
from steelyard.engine.operations.move_preview import MovePreview
from steelyard.engine.operations.overrides import (
    mark_host_down,
    mark_instance_running,
    prepare_restore,
    set_instance_ask,
)
from steelyard.engine.operations.saved_reservations import load_reservation
from steelyard.engine.resources.numa.fitting import fit_topology
from steelyard.engine.resources.numa.guest import GuestNode, GuestTopology, build_guest_topology
from steelyard.engine.resources.numa.nodes import fit_node
from steelyard.engine.scheduling.request_cache import RequestCache
from steelyard.engine.state.columns import Column, Mask, Rows
from steelyard.engine.state.deadline import Deadline, DeadlineExceededError
from steelyard.engine.state.fleet import Fleet, iter_version_tokens
from steelyard.engine.state.migration import migrate_records
from steelyard.engine.state.numa_topology import HostTopology, NodeState
from steelyard.engine.state.record_type import EPOCH_TAG_LENGTH
from steelyard.engine.state.records import (
    CONFIG,
    FORMAT,
    HOST,
    HOST_STATUS,
    IDENTITY,
    FleetIdentity,
    Host,
    HostAllocation,
    Instance,
    StoredConfig,
)
from steelyard.engine.state.transaction import Transaction
from steelyard.engine.state.usage import Counters
from steelyard.engine.view import FleetView, PoolView
from steelyard.engine.weighers import WEIGHERS
from steelyard.engine.weighers.pci import is_pci_class
from steelyard.messages import limits
from steelyard.messages.fleet_file import FleetReservation
from steelyard.messages.placing import Ask, Search
from steelyard.messages.rejections import Rejection
from steelyard.messages.reports import HostReport

__all__ = [
    "EPOCH_TAG_LENGTH",
    "FORMAT",
    "HOST",
    "HOST_STATUS",
    "IDENTITY",
    "WEIGHERS",
    "Column",
    "Counters",
    "Deadline",
    "DeadlineExceededError",
    "Engine",
    "Event",
    "Fleet",
    "FleetIdentity",
    "FleetView",
    "GuestNode",
    "GuestTopology",
    "Host",
    "HostAllocation",
    "HostPredicate",
    "HostRanking",
    "HostTopology",
    "Instance",
    "Mask",
    "MovePreview",
    "NodeState",
    "PoolView",
    "Rejection",
    "Rows",
    "SelectionConstraints",
    "Transaction",
    "build_guest_topology",
    "fit_node",
    "fit_topology",
    "is_pci_class",
    "iter_version_tokens",
    "migrate_records",
    "to_decision",
    "unpack_event",
]


class Engine:
    """A fleet in memory, and the operations on it.

    `view` is for reading. `fleet` is for the store, which keeps it equal to Redis through
    `apply_record` and `load_records`.
    """

    def __init__(self, seed: int | None = None, deadline: Deadline | None = None) -> None:
        """`seed` makes random choices repeatable. `deadline` limits the CPU time of each `execute`."""
        self.fleet = Fleet(deadline=deadline)
        self._reset_derived_state(seed)

    def _reset_derived_state(self, seed: int | None) -> None:
        self.view = FleetView(self.fleet)
        self.request_cache = RequestCache(self.fleet, Random(seed))
        self._external_hosts = ExternalHosts(self.request_cache)
        # From the first savepoint on: the transactions that `rollback_to` can undo.
        self._transaction_log: list[Transaction] | None = None

    @classmethod
    def from_records(cls, records: Mapping[str, str], now: float, seed: int | None = None) -> Engine:
        """Return an engine that holds `records`, with its time set to `now`."""
        engine = cls()
        engine.reset_to_records(records, now, seed)
        return engine

    def reset_to_records(self, records: Mapping[str, str], now: float, seed: int | None = None) -> None:
        """Become what `from_records` returns. Only the records that differ are applied."""
        self.advance_time(now)
        for _ in self.fleet.load_records(records):
            pass
        # Prices lag behind the counts, so they would remember the replaced records.
        for histogram in (self.fleet.size_histogram, self.fleet.hosts.devices.histogram):
            if histogram:
                histogram.invalidate_prices()
        self._reset_derived_state(seed)

    def advance_time(self, now: float) -> None:
        """Set the time, in seconds since the epoch. It must be above 0 before any host is added."""
        self.fleet.expiry_tracker.advance_time(now)

    def begin_transaction(self) -> Transaction:
        transaction = Transaction(self.fleet)
        if self._transaction_log is not None:
            self._transaction_log.append(transaction)
        return transaction

    def execute(
        self,
        method: str,
        params: Any,
        transaction: Transaction | None = None,
        cpu_timeout_s: float = limits.CALL_CPU_TIMEOUT_S,
    ) -> Any:
        """Run the wire method `method` with its params struct, and return its result struct.

        Its writes are recorded in `transaction`, which must be new. If it raises Error, what
        `transaction` still holds must be committed regardless. After `cpu_timeout_s` on the
        deadline's clock it raises DeadlineExceededError, and leaves no writes and no events.
        """
        return execute_method(
            self.request_cache, transaction or self.begin_transaction(), method, params, cpu_timeout_s
        )

    def run_maintenance(self) -> Transaction:
        """Do a bounded amount of the work that time makes due, and return the transaction to commit."""
        transaction = self.begin_transaction()
        run_maintenance(self.request_cache, transaction)
        return transaction

    def create_identity(self, fleet_id: str, *, is_lost: bool) -> Transaction:
        """Give a new fleet its id. With `is_lost`, it is out of service until an operator acts."""
        transaction = self.begin_transaction()
        create_identity(transaction, fleet_id, is_lost)
        return transaction

    def record_clock_jump(self) -> Transaction:
        """Restart every claim's `claim_ttl_s`, because the clock has jumped forward."""
        transaction = self.begin_transaction()
        record_clock_jump(transaction)
        return transaction

    def create_savepoint(self) -> int:
        """Return a marker for `rollback_to`. Undo information accumulates until `release_savepoints`."""
        if self._transaction_log is None:
            self._transaction_log = []
        return len(self._transaction_log)

    def rollback_to(self, savepoint: int) -> None:
        """Undo every call since `savepoint`, which stays valid."""
        while self._transaction_log and len(self._transaction_log) > savepoint:
            self._transaction_log.pop().roll_back()

    def release_savepoints(self) -> None:
        """Keep every change so far, and invalidate all savepoints."""
        self._transaction_log = None

    def build_move_preview(self, instance: Instance, request: Search) -> MovePreview:
        """Compile the move of `instance`, with the fields that `request` overrides."""
        return MovePreview(self.request_cache, instance, request)

    @property
    def reads_request_fields(self) -> bool:
        """Whether a policy, tag or plug-in may make the valid hosts depend on any field of a request."""
        config = self.fleet.config
        return bool(config.policies or config.plugins or self.request_cache.compiled_config.request_fields)

    def get_metric_weights(self) -> dict[str, float]:
        """Return each weighed metric's ratio times the fleet's multiplier, omitting zeros."""
        compiled_config = self.request_cache.compiled_config
        return {
            name: weight
            for multiplier in compiled_config.multipliers
            if multiplier.weigher.name == "metrics"
            for name, ratio in compiled_config.metric_ratios.items()
            if (weight := ratio * multiplier.fleet_default)
        }

    def set_instance_ask(self, name: str, ask: Ask) -> None:
        """Record what an adopted instance requested, as a fleet file states it."""
        set_instance_ask(self.request_cache, self.begin_transaction(), name, ask)

    def load_reservation(self, reservation: FleetReservation) -> None:
        """Add a reservation whose blocks a fleet file lists."""
        load_reservation(self.request_cache, self.begin_transaction(), reservation)

    def mark_instance_running(self, name: str) -> None:
        """Apply the effect of a report that lists the instance as claimed: it stops counting as I/O."""
        mark_instance_running(self.request_cache, self.begin_transaction(), name)

    def mark_host_down(self, name: str) -> None:
        """Make a host down until its next full report, whatever `host_down_after_s` is."""
        mark_host_down(self.begin_transaction(), name)

    def prepare_restore(self) -> None:
        """Adjust records that were loaded from a backup, which may be older than the hosts' state."""
        prepare_restore(self.begin_transaction())

    def set_external_config(self, document: dict[str, Any]) -> None:
        """Replace the config without the checks of `set_config`."""
        self.begin_transaction().write_record(CONFIG, "", StoredConfig(0, document))

    def set_external_host(
        self, report: HostReport, handle: Any, *, instance_count: int = 0, io_ops: int = 0
    ) -> None:
        """Add or replace a host whose usage another system owns, given as `used` in the inventory.

        The host is up and enabled as of the engine's time. `handle` is the caller's object for it:
        predicates receive it, and selections return it. `report.instances` is ignored.
        """
        self._external_hosts.set_host(self.begin_transaction(), report, handle, instance_count, io_ops)

    def remove_external_host(self, name: str) -> None:
        self._external_hosts.remove_host(self.begin_transaction(), name)

    def select_hosts(self, ask: Ask, constraints: SelectionConstraints) -> HostRanking | None:
        """Rank the external hosts for one instance, without claiming. Return None if none is valid."""
        return self._external_hosts.select_hosts(ask, constraints)

    def filter_hosts(self, ask: Ask, constraints: SelectionConstraints) -> list[Any]:
        """Return the handles of the valid external hosts, unranked."""
        return self._external_hosts.filter_hosts(ask, constraints)

    def list_rejections(self, ask: Ask, constraints: SelectionConstraints) -> list[Rejection]:
        """Return how many hosts each rule rejects."""
        return self._external_hosts.list_rejections(ask, constraints)
