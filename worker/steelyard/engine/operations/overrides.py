"""State changes that no wire method makes: for fleet files, plans and restored backups."""

from msgspec import Raw
from msgspec.structs import replace

from steelyard.engine.operations.audit import record_change
from steelyard.engine.operations.instances import write_instance
from steelyard.engine.scheduling.request_cache import RequestCache
from steelyard.engine.state.record_type import encode_json
from steelyard.engine.state.records import HOST_STATUS, IDENTITY, INSTANCE
from steelyard.engine.state.transaction import Transaction
from steelyard.messages.base import normalize_host_name
from steelyard.messages.placing import Ask


def mark_instance_running(request_cache: RequestCache, transaction: Transaction, name: str) -> None:
    if instance := transaction.read_record(INSTANCE, name):
        allocations = tuple(
            replace(allocation, claimed_at=0.0, is_building=False, unconfirmed_since=0.0)
            for allocation in instance.allocations
        )
        write_instance(request_cache, transaction, name, instance, replace(instance, allocations=allocations))


def set_instance_ask(request_cache: RequestCache, transaction: Transaction, name: str, ask: Ask) -> None:
    if instance := transaction.read_record(INSTANCE, name):
        priority = (ask.priority or 0) if ask.preemptible else None
        updated = replace(instance, ask=Raw(encode_json(ask)), priority=priority)
        write_instance(request_cache, transaction, name, instance, updated)


def mark_host_down(transaction: Transaction, name: str) -> None:
    key = normalize_host_name(name)
    if status := transaction.read_record(HOST_STATUS, key):
        transaction.write_record(HOST_STATUS, key, replace(status, last_heartbeat_at=0.0))


def prepare_restore(transaction: Transaction) -> None:
    fleet = transaction.fleet
    if fleet.identity:
        transaction.write_record(IDENTITY, "", replace(fleet.identity, confirmed=True, first_report_at=0.0))
        record_change(transaction, "restore", f"fleet {fleet.identity.id}", ["~ restored from a backup"])
    # A host may have filled up since the backup, so it is down until it has sent a full report.
    for key in list(fleet.hosts.row_by_key):
        if status := transaction.read_record(HOST_STATUS, key):
            transaction.write_record(
                HOST_STATUS, key, replace(status, last_heartbeat_at=0.0, is_awaited=True)
            )
