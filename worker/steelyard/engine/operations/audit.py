"""The audit log. Its entries are records, so they commit with their change and are part of a backup."""

from collections.abc import Sequence

from steelyard.engine.scheduling.request_cache import RequestCache
from steelyard.engine.state.records import AUDIT_ENTRY, AUDIT_POSITION
from steelyard.engine.state.transaction import Transaction
from steelyard.messages import limits
from steelyard.messages.audit import AuditEntry, AuditPage, ListAudit


def record_change(transaction: Transaction, method: str, target: str, changes: Sequence[str]) -> AuditEntry:
    """Append an entry for the wire method `method`, and evict the oldest one if the log is full."""
    entry_id = (transaction.read_record(AUDIT_POSITION) or 0) + 1
    entry = AuditEntry(
        entry_id, transaction.fleet.now, transaction.user, method, target, _truncate_changes(changes)
    )
    transaction.write_record(AUDIT_POSITION, "", entry_id)
    transaction.write_record(AUDIT_ENTRY, str(entry_id), entry)
    if entry_id > limits.AUDIT_ENTRIES:
        transaction.write_record(AUDIT_ENTRY, str(entry_id - limits.AUDIT_ENTRIES), None)
    transaction.audit_entry = entry
    return entry


def list_audit(request_cache: RequestCache, transaction: Transaction, request: ListAudit) -> AuditPage:
    fleet, page = transaction.fleet, AuditPage([])
    entry_id = fleet.get_record(AUDIT_POSITION) or 0
    if request.before is not None:
        entry_id = min(entry_id, request.before - 1)
    while entry := fleet.get_record(AUDIT_ENTRY, str(entry_id)):
        if len(page.entries) == request.limit:
            page.next = entry_id + 1
            break
        if request.user in (None, entry.user):
            page.entries.append(entry)
        entry_id -= 1
    return page


def _truncate_changes(changes: Sequence[str]) -> list[str]:
    lines: list[str] = []
    remaining_length = limits.AUDIT_ENTRY_LENGTH
    for index, line in enumerate(changes):
        if remaining_length <= 0:
            return [*lines, f"... and {len(changes) - index:,} more"]
        max_length = limits.AUDIT_ENTRY_LENGTH // 4
        lines.append(line if len(line) <= max_length else line[:max_length] + "...")
        remaining_length -= len(lines[-1])
    return lines
