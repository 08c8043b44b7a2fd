"""The mirror: all records, and the tables derived from them."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Final

import numpy as np

from steelyard.engine.state.admission import AdmissionTable, update_index
from steelyard.engine.state.bulk_load import InstanceBatch
from steelyard.engine.state.columns import Column
from steelyard.engine.state.deadline import Deadline
from steelyard.engine.state.expiry import ExpiryTracker
from steelyard.engine.state.groups import GroupTable, list_member_moves, list_memberships
from steelyard.engine.state.host_table import HostTable
from steelyard.engine.state.pools import POOL_PREFIX, PoolTable
from steelyard.engine.state.preemptible import PreemptibleTable
from steelyard.engine.state.quotas import PROJECT_PREFIX, QuotaLimits, compute_quota_usage
from steelyard.engine.state.record_type import EPOCH_TAG_LENGTH, TOKEN_LENGTH, RecordType, encode_json
from steelyard.engine.state.records import (
    BLOCKS,
    CONFIG,
    EXTERNAL_USAGE,
    HOST,
    HOST_STATUS,
    IDENTITY,
    INSTANCE,
    LISTING,
    PREEMPTION,
    RESERVATION,
    FleetIdentity,
    Host,
    HostAllocation,
    HostStatus,
    Instance,
    Preemption,
    Reservation,
    ReservedBlocks,
    StoredConfig,
)
from steelyard.engine.state.request_histogram import InstanceSize, SizeHistogram
from steelyard.engine.state.usage import (
    INSTANCES,
    IO_OPS,
    Counters,
    add_to_counters,
    compute_allocation_usage,
    compute_usage,
)
from steelyard.messages.codec import convert_value
from steelyard.messages.config import Config

# Takes the key, the old text, the old record if it is decoded already, the new record and the deltas.
_ApplyFunction = Callable[[str, str | None, Any, Any, Counters | None], None]
_PLAIN_COUNTERS: Final = frozenset((INSTANCES, IO_OPS, "VCPU", "MEMORY_MB", "DISK_GB"))
_LOAD_CHUNK_SIZE: Final = 5_000
_NO_COUNTERS: dict[str, int] = {}


def iter_version_tokens(epoch_tag: int = 0, start: int = 0) -> Iterator[str]:
    """Return an iterator of version tokens. Writers whose `start` values are far apart never collide."""
    pattern = f"{epoch_tag:0{EPOCH_TAG_LENGTH}x}%0{TOKEN_LENGTH - EPOCH_TAG_LENGTH}x"
    return map(pattern.__mod__, itertools.count(start))


def _diff_records(old_records: dict[str, str], new_records: Mapping[str, str]) -> dict[str, str]:
    """Return the writes that turn `old_records` into `new_records`; "" deletes a record."""
    writes = {key: text for key, text in new_records.items() if old_records.get(key) != text}
    deleted_count = len(old_records) + sum([key not in old_records for key in writes]) - len(new_records)
    # The newest records are the likeliest to have been deleted.
    deleted_keys = itertools.filterfalse(new_records.__contains__, reversed(old_records))
    return writes | dict.fromkeys(itertools.islice(deleted_keys, deleted_count), "")


class Fleet:
    """`apply_record` and its bulk forms are the only writers.

    The state depends on the records and the time, not on their order.
    """

    def __init__(self, version_tokens: Iterator[str] | None = None, deadline: Deadline | None = None) -> None:
        self.deadline = deadline or Deadline()
        self.version_tokens = version_tokens or iter_version_tokens()
        self.records: dict[str, str] = {}
        self.counters: Counters = {}
        self.hosts = HostTable()
        self.expiry_tracker = ExpiryTracker(self.hosts)
        self.groups = GroupTable()
        # Maintained only under `scheduler.packing: defrag`.
        self.size_histogram: SizeHistogram | None = None
        self.pools = PoolTable()
        self.config, self.config_version = Config(), 0
        self.identity: FleetIdentity | None = None
        # The removal time of each tombstone, by record key.
        self.tombstones: dict[str, float] = {}
        # Rows whose last listing would change nothing if it came again.
        self.reconciled_rows: set[int] = set()
        # Rows of the hosts that have not reported since a restore.
        self.awaited_rows: set[int] = set()
        # By instance id: the names of the records whose `duplicate_of` is that id.
        self.duplicate_names: dict[str, set[str]] = {}
        # The record keys of the instances that several hosts report.
        self.multi_host_keys: set[str] = set()
        self.admission = AdmissionTable()
        # By reservation name: the keys of its instances.
        self.reserved_instance_keys: dict[str, set[str]] = {}
        self.preemptible = PreemptibleTable()
        self.quota_limits: QuotaLimits = {}
        # By prefix: the type to decode a record as, if its content matters, and the function to apply it.
        self._apply_table: dict[str, tuple[RecordType[Any] | None, _ApplyFunction]] = {
            INSTANCE.prefix: (INSTANCE, self._apply_instance),
            HOST_STATUS.prefix: (HOST_STATUS, self._apply_host_status),
            HOST.prefix: (HOST, self._apply_host),
            LISTING.prefix: (None, self._apply_listing),
            CONFIG.prefix: (CONFIG, self._apply_config),
            IDENTITY.prefix: (IDENTITY, self._apply_identity),
            RESERVATION.prefix: (RESERVATION, self._apply_reservation),
            BLOCKS.prefix: (BLOCKS, self._apply_blocks),
            PREEMPTION.prefix: (PREEMPTION, self._apply_preemption),
            EXTERNAL_USAGE.prefix: (EXTERNAL_USAGE, self._apply_external_usage),
        }

    @property
    def now(self) -> float:
        return self.expiry_tracker.now

    @property
    def is_awaiting_reports(self) -> bool:
        """Whether `awaited_rows` are still awaited: for host_down_after_s from any host's first report."""
        first_report_at = (self.identity.first_report_at if self.identity else 0.0) or self.now
        return (
            bool(self.awaited_rows) and self.now < first_report_at + self.config.scheduler.host_down_after_s
        )

    def get_counter(self, owner: str, name: str) -> int:
        return self.counters.get(owner, _NO_COUNTERS).get(name, 0)

    def get_record[T](self, record_type: RecordType[T], name: str = "") -> T | None:
        text = self.records.get(record_type.prefix + name)
        return record_type.decode_record(text) if text else None

    def load_records(self, records: Mapping[str, str]) -> Iterator[None]:
        """Replace all records, yielding periodically so that the caller can run its event loop.

        Only differences are applied, so that a reload is quick.
        """
        is_first_load = not self.records
        if not is_first_load:
            records = _diff_records(self.records, records)
        for key in (CONFIG.prefix, IDENTITY.prefix):
            if key in records:
                self.apply_record(key, records[key])
        # Hosts come first, so that their rows are written in order.
        host_keys = [key for key in records if key[0] == HOST.prefix]
        for chunk in itertools.batched(host_keys, _LOAD_CHUNK_SIZE, strict=False):
            if is_first_load:
                self.hosts.add_unused_hosts([(key[1:], HOST.decode_record(records[key])) for key in chunk])
                self.records.update({key: records[key] for key in chunk})
            else:
                for key in chunk:
                    self.apply_record(key, records[key])
            yield
        batch = InstanceBatch(self.hosts, self.pools, self.quota_limits)
        skipped_prefixes = CONFIG.prefix + IDENTITY.prefix + HOST.prefix + LISTING.prefix * is_first_load
        items = iter(records.items())
        for _ in range(0, len(records), _LOAD_CHUNK_SIZE):
            chunk_items = itertools.islice(items, _LOAD_CHUNK_SIZE)
            for key, text in batch.add_instances(chunk_items) if is_first_load else chunk_items:
                if key[0] not in skipped_prefixes:
                    self.apply_record(key, text)
            yield
        if is_first_load:
            self._finish_first_load(records, batch)

    def add_plain_instances(
        self, host: str, texts: dict[str, str], resources: list[dict[str, int]], deltas: Counters
    ) -> None:
        """Apply new records, by key, of instances that `host` lists with nothing but `resources`.

        The result is that of `apply_record` for each. They must have no group and no quota.
        """
        row = self.hosts.row_by_key[host]
        self.records.update(texts)
        self.hosts.instance_keys[row].update(texts)
        self.reconciled_rows.discard(row)
        totals: dict[str, int] = {}
        for amounts in resources:
            for name, amount in amounts.items():
                totals[name] = totals.get(name, 0) + amount
            if self.size_histogram:
                self.size_histogram.count_instance(
                    InstanceSize.from_allocation(HostAllocation(host, amounts)), 1
                )
        usage = compute_allocation_usage(HostAllocation(host, totals), self.pools)
        usage[host][INSTANCES] = len(texts)
        self.apply_usage(usage, 1, deltas)

    def apply_record(
        self,
        key: str,
        text: str | None,
        record: Any = None,
        deltas: Counters | None = None,
        old_record: Any = None,
    ) -> None:
        """Set the record `key` to `text`, or delete it if `text` is empty. Add counter changes to `deltas`.

        `record` and `old_record` are the new and the current value, if the caller has them decoded.
        """
        old_text = self.records.get(key)
        record_type, apply_function = self._apply_table.get(key[0], (None, None))
        if record is None and text and record_type:
            record = record_type.decode_record(text)
        if text:
            self.records[key] = text
        elif old_text:
            del self.records[key]
        if apply_function:
            apply_function(key, old_text, old_record, record, deltas)

    def list_host_instances(self, row: int) -> list[tuple[str, Instance]]:
        """Return the id and record of each instance with an allocation on the host, sorted by id."""
        return [
            (key[1:], INSTANCE.decode_record(self.records[key]))
            for key in sorted(self.hosts.instance_keys[row])
        ]

    def get_metric_column(self, name: str) -> Column:
        """Return a metric's column, NaN where it is missing. It is updated until the config changes."""
        hosts = self.hosts
        if name not in hosts.metrics:
            column = hosts.metrics[name] = np.full(hosts.size, np.nan)
            for key, row in hosts.row_by_key.items():
                if status := self.get_record(HOST_STATUS, key):
                    column[row] = status.metrics.get(name, np.nan)
        return hosts.metrics[name]

    def _apply_instance(
        self,
        key: str,
        old_text: str | None,
        old: Instance | None,
        new: Instance | None,
        deltas: Counters | None,
    ) -> None:
        if old_text:
            self._account_instance(key, old or INSTANCE.decode_record(old_text), -1, deltas)
        if new:
            self._account_instance(key, new, 1, deltas)

    def _finish_first_load(self, records: Mapping[str, str], batch: InstanceBatch) -> None:
        """It does not yield, so that an interrupted load leaves records and counters consistent."""
        self.records = dict(records)
        for row, keys in batch.iter_keys_by_row():
            self.hosts.instance_keys[row].update(keys)
        self.apply_usage(batch.compute_usage(), 1, None)
        for group, row in batch.memberships:
            self.groups.update_member_count(group, row, False, 1)
        if self.size_histogram:
            batch.count_sizes(self.size_histogram)

    def _apply_listing(
        self, key: str, old_text: str | None, old: Any, new: Any, deltas: Counters | None
    ) -> None:
        self.reconciled_rows.discard(self.hosts.row_by_key.get(key[1:], -1))

    def _apply_identity(
        self,
        key: str,
        old_text: str | None,
        old: Any,
        identity: FleetIdentity | None,
        deltas: Counters | None,
    ) -> None:
        self.identity = identity

    def _apply_reservation(
        self,
        key: str,
        old_text: str | None,
        old: Any,
        reservation: Reservation | None,
        deltas: Counters | None,
    ) -> None:
        if reservation:
            self.admission.reservations[key[1:]] = reservation
        elif old_text:
            del self.admission.reservations[key[1:]]

    def _apply_blocks(
        self, key: str, old_text: str | None, old: Any, new: ReservedBlocks | None, deltas: Counters | None
    ) -> None:
        for blocks, sign in ((BLOCKS.decode_record(old_text) if old_text else None, -1), (new, 1)):
            if blocks:
                self.admission.index_blocks(blocks, sign)
                self._charge_host(blocks.host, blocks.unused, sign, deltas)

    def _apply_preemption(
        self, key: str, old_text: str | None, old: Any, new: Preemption | None, deltas: Counters | None
    ) -> None:
        for preemption, sign in ((self.admission.preemptions.get(key[1:]), -1), (new, 1)):
            if preemption:
                self.admission.index_preemption(key[1:], preemption, sign)
                self._charge_host(preemption.host, preemption.overlap, -sign, deltas)

    def _charge_host(self, host: str, usage: Counters, sign: int, deltas: Counters | None) -> None:
        row = self.hosts.get_or_create_row(host)
        self.apply_usage(usage, sign, deltas)
        self._delete_row_if_unused(row)

    def _apply_external_usage(
        self, key: str, old_text: str | None, old: Any, usage: dict[str, int] | None, deltas: Counters | None
    ) -> None:
        if old_text:
            self._charge_host(key[1:], {key[1:]: EXTERNAL_USAGE.decode_record(old_text)}, -1, deltas)
        if usage:
            self._charge_host(key[1:], {key[1:]: usage}, 1, deltas)

    def _apply_host(
        self, key: str, old_text: str | None, old: Any, host: Host | None, deltas: Counters | None
    ) -> None:
        row = self.hosts.get_or_create_row(key[1:])
        self.hosts.update_host(row, host, self.counters.get(key[1:], _NO_COUNTERS))
        self._delete_row_if_unused(row)

    def _apply_host_status(
        self, key: str, old_text: str | None, old: Any, status: HostStatus | None, deltas: Counters | None
    ) -> None:
        row = self.hosts.get_or_create_row(key[1:])
        self.expiry_tracker.update_liveness(row, status)
        if status and status.is_awaited:
            self.awaited_rows.add(row)
        else:
            self.awaited_rows.discard(row)
        for name, column in self.hosts.metrics.items():
            value = status.metrics.get(name, np.nan) if status else np.nan
            if value != column[row]:
                column[row] = value
                self.hosts.journal.mark_dirty(row)
        self._delete_row_if_unused(row)

    def _apply_config(
        self,
        key: str,
        old_text: str | None,
        old: Any,
        stored_config: StoredConfig | None,
        deltas: Counters | None,
    ) -> None:
        old_config, self.config = (
            self.config,
            convert_value(stored_config.document, Config) if stored_config else Config(),
        )
        self.config_version = stored_config.version if stored_config else 0
        if self.config.pools != old_config.pools:
            self._replace_pools(PoolTable(self.config.pools), deltas)
        if self.config.quotas != old_config.quotas:
            self._replace_quotas({quota.project: quota.limits for quota in self.config.quotas}, deltas)
        if self.config.scheduler.packing != old_config.scheduler.packing:
            self.size_histogram = self._build_size_histogram()
        self.hosts.metrics.clear()
        self.hosts.generation += 1
        self.expiry_tracker.apply_settings(self.config.scheduler)

    def _replace_quotas(self, quota_limits: QuotaLimits, deltas: Counters | None) -> None:
        """Replace the limits, and count again the projects whose set of counters has changed."""
        old_limits, self.quota_limits = self.quota_limits, quota_limits
        new_counters: dict[str, dict[str, int]] = {}
        for project in old_limits.keys() | quota_limits.keys():
            if old_limits.get(project, {}).keys() != quota_limits.get(project, {}).keys():
                owner = PROJECT_PREFIX + project
                self.apply_usage({owner: self.counters.get(owner, _NO_COUNTERS).copy()}, -1, deltas)
                if project in quota_limits:
                    new_counters[project] = quota_limits[project]
        if not new_counters:
            return
        # Searching the text for one project is faster than decoding it.
        substring = encode_json(*new_counters).decode() if len(new_counters) == 1 else ""
        records = (item for item in self.records.items() if substring in item[1])
        batch = InstanceBatch(self.hosts, PoolTable(), new_counters)
        for instance in batch.decode_ineligible_instances(records):
            self.apply_usage(compute_quota_usage(instance, new_counters), 1, deltas)
        shared_usage = batch.compute_shared_usage()
        self.apply_usage(
            {key: shared_usage[key] for key in shared_usage if key.startswith(PROJECT_PREFIX)}, 1, deltas
        )

    def _build_size_histogram(self) -> SizeHistogram | None:
        if self.config.scheduler.packing == "none":
            return None
        histogram, batch = SizeHistogram(), InstanceBatch(self.hosts, self.pools, {})
        for instance in batch.decode_ineligible_instances(self.records.items()):
            histogram.count_instance(InstanceSize.from_allocation(instance.allocations[0]), 1)
        batch.count_sizes(histogram)
        return histogram

    def _replace_pools(self, pools: PoolTable, deltas: Counters | None) -> None:
        """Replace the pool table, and charge again the instances whose serving pools have changed."""
        old_pools, self.pools = self.pools, pools
        has_same_names = old_pools.by_name.keys() == pools.by_name.keys()
        affected_keys: set[str] = set()
        for host in (
            old_pools.pool_set_index_by_host.keys() | pools.pool_set_index_by_host.keys()
        ) & self.hosts.row_by_key.keys():
            default_pools = [
                {
                    name: serving_pools[0].name
                    for name, serving_pools in pool_table.get_pool_set(host).serving_pools.items()
                }
                for pool_table in (old_pools, pools)
            ]
            if default_pools[0] != default_pools[1] or (default_pools[0] and not has_same_names):
                affected_keys |= self.hosts.instance_keys[self.hosts.row_by_key[host]]
        records = [(key, self.records[key]) for key in affected_keys]
        for pool_table, sign in ((old_pools, -1), (pools, 1)):
            batch = InstanceBatch(self.hosts, pool_table, {})
            for instance in batch.decode_ineligible_instances(records):
                self.apply_usage(compute_usage(instance, pool_table), sign, deltas)
            self.apply_usage(batch.compute_usage(), sign, deltas)
        for name in pools.by_name:
            owner = pools.build_counter_key(name)
            pools.update_usage(owner, self.counters.get(owner, _NO_COUNTERS))

    def _account_instance(self, key: str, instance: Instance, sign: int, deltas: Counters | None) -> None:
        if not instance.allocations:
            if sign > 0:
                self.tombstones[key] = instance.removed_at
            else:
                del self.tombstones[key]
            return
        hosts, primary_allocation = self.hosts, instance.allocations[0]
        rows: tuple[int, ...]
        if len(instance.allocations) == 1 and instance.destination is None:
            rows = (hosts.get_or_create_row(primary_allocation.host),)
            if primary_allocation.claimed_at and not primary_allocation.has_io_operation:
                self.expiry_tracker.count_claim(rows[0], primary_allocation.claimed_at, sign)
            usage = compute_allocation_usage(primary_allocation, self.pools)
        else:
            rows, usage = self._count_claims(instance, sign), compute_usage(instance, self.pools)
            if sign < 0:
                self.multi_host_keys.discard(key)
            elif len(instance.allocations) > 1:
                self.multi_host_keys.add(key)
        if self.size_histogram:
            self.size_histogram.count_instance(InstanceSize.from_allocation(primary_allocation), sign)
        if primary_allocation.devices:
            hosts.devices.histogram.count_instance(
                instance.ask, primary_allocation.resources, primary_allocation.devices, sign
            )
        self.apply_usage(usage, sign, deltas)
        if instance.group or instance.destination:
            for group, host, is_ignored in list_memberships(instance):
                self.groups.update_member_count(group, hosts.row_by_key[host], is_ignored, sign)
            for group, source, destination in list_member_moves(instance):
                self.groups.update_move_count(
                    group, hosts.row_by_key[source], hosts.row_by_key[destination], sign
                )
        if self.quota_limits:
            self.apply_usage(compute_quota_usage(instance, self.quota_limits), sign, deltas)
        if instance.priority is not None and not instance.destination:
            self.preemptible.count_instance(rows[0], instance.priority, primary_allocation, sign)
        if primary_allocation.reservation or instance.destination:
            for reservation in {allocation.reservation for allocation in instance.get_all_allocations()}:
                if reservation:
                    update_index(self.reserved_instance_keys, reservation, key, sign)
        if instance.duplicate_of:
            update_index(self.duplicate_names, instance.duplicate_of, key[1:], sign)
        for row in rows:
            self.reconciled_rows.discard(row)
            if sign > 0:
                hosts.instance_keys[row].add(key)
            else:
                hosts.instance_keys[row].remove(key)
                self._delete_row_if_unused(row)

    def _count_claims(self, instance: Instance, sign: int) -> tuple[int, ...]:
        """Count the claims of an instance with several allocations, once per host. Return the hosts' rows."""
        claimed_at_by_row: dict[int, float] = {}
        for allocation in instance.get_all_allocations():
            row = self.hosts.get_or_create_row(allocation.host)
            # -1 marks a host on which the instance has an I/O operation, which does not expire.
            previous_claimed_at = claimed_at_by_row.get(row, 0.0)
            has_io_operation = allocation.has_io_operation or previous_claimed_at < 0
            claimed_at_by_row[row] = (
                -1.0 if has_io_operation else allocation.claimed_at or previous_claimed_at
            )
        for row, claimed_at in claimed_at_by_row.items():
            if claimed_at > 0:
                self.expiry_tracker.count_claim(row, claimed_at, sign)
        return tuple(claimed_at_by_row)

    def apply_usage(self, usage: Counters, sign: int, deltas: Counters | None) -> None:
        """Add `sign` x `usage` to the counters. Only records and `Transaction.override_usage` call for it."""
        for owner, amounts in usage.items():
            counters = add_to_counters(self.counters, owner, amounts, sign)
            if deltas is not None:
                add_to_counters(deltas, owner, amounts, sign)
            row = self.hosts.row_by_key.get(owner)
            if row is None:
                if owner.startswith(POOL_PREFIX):
                    self.pools.update_usage(owner, counters)
            else:
                if row in self.hosts.numa.topologies or not _PLAIN_COUNTERS.issuperset(amounts):
                    self.hosts.add_part_usage(row, amounts, sign)
                self.hosts.add_usage(row, amounts, sign)

    def _delete_row_if_unused(self, row: int) -> None:
        hosts = self.hosts
        if not (
            hosts.instance_keys[row]
            or hosts.known[row]
            or hosts.keys[row] in self.counters
            or HOST_STATUS.prefix + hosts.keys[row] in self.records
            or self.admission.has_host(hosts.keys[row])
        ):
            self.reconciled_rows.discard(row)
            hosts.delete_row(row)
