"""Handlers for agents: reports, heartbeats and build failures."""

from msgspec.structs import replace

from steelyard.engine.operations.admin import create_host, require_host
from steelyard.engine.operations.fleet_identity import record_first_report
from steelyard.engine.operations.history_events import record_event, record_removal
from steelyard.engine.operations.instances import remove_host_allocation, write_instance
from steelyard.engine.operations.reconcile import reconcile_instances
from steelyard.engine.scheduling.request_cache import RequestCache
from steelyard.engine.state.fleet import Fleet
from steelyard.engine.state.record_type import TOKEN_LENGTH, encode_json
from steelyard.engine.state.records import HOST, HOST_STATUS, INSTANCE, LISTING, HostSpec, HostStatus
from steelyard.engine.state.transaction import Transaction
from steelyard.messages import limits
from steelyard.messages.base import normalize_host_name
from steelyard.messages.errors import InvalidRequest
from steelyard.messages.placing import Done
from steelyard.messages.reports import BuildFailure, Heartbeat, HostReport, Outcome, Receipt

_MAX_BOOT_IDS = 16
_MAX_BUILD_FAILURES = 1_000


def report_host(request_cache: RequestCache, transaction: Transaction, report: HostReport) -> Receipt:
    fleet, key = transaction.fleet, normalize_host_name(report.name)
    status = transaction.read_record(HOST_STATUS, key) or HostStatus()
    if reason := _get_stale_outcome(status, report.boot, report.seq):
        return _build_receipt(fleet, reason)
    is_repeat = report.seq is not None and status.report_id == (report.boot, report.seq)
    status.is_awaited = False
    record_first_report(transaction)
    _write_host_spec(transaction, key, report)
    listing = transaction.guard_version(LISTING.prefix + key)
    if report.instances is None:
        if listing:
            transaction.write_record(LISTING, key, None)
    else:
        if not listing or listing[TOKEN_LENGTH:] != encode_json(report.instances).decode():
            transaction.write_record(LISTING, key, report.instances)
        if fleet.hosts.row_by_key[key] not in fleet.reconciled_rows and reconcile_instances(
            request_cache, transaction, key, report.instances, is_repeat=is_repeat
        ):
            status.failed_at = {}
    if report.boot is not None:
        status.seq_by_boot[report.boot] = report.seq or status.seq_by_boot.get(report.boot, 0)
        status.seq_by_boot = dict(list(status.seq_by_boot.items())[-_MAX_BOOT_IDS:])
    if report.failed_builds > status.reported_failure_count:
        status.reported_failures_increased_at = fleet.now
    status.reported_failure_count, status.metrics, status.report_id = (
        report.failed_builds,
        report.metrics,
        (report.boot, report.seq),
    )
    return _record_heartbeat(transaction, key, status)


def handle_heartbeat(request_cache: RequestCache, transaction: Transaction, request: Heartbeat) -> Receipt:
    fleet, key = transaction.fleet, normalize_host_name(request.name)
    status = transaction.read_record(HOST_STATUS, key)
    if status is None or not status.last_heartbeat_at or status.report_id != (request.boot, request.seq):
        return _build_receipt(
            fleet, (status and _get_stale_outcome(status, request.boot, request.seq)) or "unknown_report"
        )
    if fleet.hosts.row_by_key[key] not in fleet.reconciled_rows:
        listing = transaction.read_record(LISTING, key)
        if listing is not None and reconcile_instances(
            request_cache, transaction, key, listing, is_repeat=True
        ):
            status.failed_at = {}
    return _record_heartbeat(transaction, key, status)


def report_build_failure(
    request_cache: RequestCache, transaction: Transaction, failure: BuildFailure
) -> Done:
    key, _ = require_host(transaction, failure.host)
    instance = transaction.read_record(INSTANCE, failure.instance)
    reason = f"the cause was the {failure.cause}"
    if instance and instance.destination and instance.destination.allocations[0].host == key:
        record_event(transaction, failure.instance, instance, key, "build_failed", reason)
        record_event(transaction, failure.instance, instance, key, "move_abandoned", "the build failed")
        write_instance(
            request_cache, transaction, failure.instance, instance, replace(instance, destination=None)
        )
    elif instance and any(
        allocation.host == key and allocation.is_building for allocation in instance.allocations
    ):
        record_removal(transaction, failure.instance, instance, key, "build_failed", reason)
        write_instance(
            request_cache, transaction, failure.instance, instance, remove_host_allocation(instance, key)
        )
    if failure.cause == "host":
        status = transaction.read_record(HOST_STATUS, key) or HostStatus()
        _delete_expired_failures(transaction.fleet, status)
        status.failed_at.setdefault(failure.instance, transaction.fleet.now)
        transaction.write_record(HOST_STATUS, key, status)
    return Done()


def build_host_spec(report: HostReport) -> HostSpec:
    return HostSpec(
        report.inventory,
        report.zone,
        report.cell,
        report.rack,
        report.traits,
        report.labels,
        report.hypervisor_version,
        report.devices,
        report.numa_nodes,
    )


def _get_stale_outcome(status: HostStatus, boot: str | None, seq: int | None) -> Outcome | None:
    if boot is None or boot not in status.seq_by_boot:
        return None
    if boot != next(reversed(status.seq_by_boot)):
        return "replaced_boot"
    return "stale" if seq is not None and seq < status.seq_by_boot[boot] else None


def _write_host_spec(transaction: Transaction, key: str, report: HostReport) -> None:
    hosts = transaction.fleet.hosts
    if len(hosts.free.keys() | report.inventory.keys()) > limits.CLASSES_PER_FLEET:
        hosts.drop_unused_classes()
        if len(hosts.free.keys() | report.inventory.keys()) > limits.CLASSES_PER_FLEET:
            raise InvalidRequest(
                f"inventory: a fleet may have {limits.CLASSES_PER_FLEET} resource classes at most"
            )
    spec = build_host_spec(report)
    host = transaction.read_record(HOST, key) or create_host(transaction.fleet, report.name)
    if host.spec != spec or host.name != report.name:
        transaction.write_record(HOST, key, replace(host, name=report.name, spec=spec))


def _record_heartbeat(transaction: Transaction, key: str, status: HostStatus) -> Receipt:
    status.last_heartbeat_at = transaction.fleet.now
    _delete_expired_failures(transaction.fleet, status)
    transaction.write_record(HOST_STATUS, key, status)
    return _build_receipt(transaction.fleet, "accepted")


def _delete_expired_failures(fleet: Fleet, status: HostStatus) -> None:
    if status.failed_at:
        cutoff = fleet.now - fleet.config.scheduler.build_failure_window_s
        status.failed_at = {
            name: timestamp
            for name, timestamp in list(status.failed_at.items())[-_MAX_BUILD_FAILURES:]
            if timestamp > cutoff
        }


def _build_receipt(fleet: Fleet, outcome: Outcome) -> Receipt:
    return Receipt(outcome, fleet.identity.id if fleet.identity else None)
