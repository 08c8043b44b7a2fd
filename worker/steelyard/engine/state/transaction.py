"""The effect of one call: applied to the mirror immediately, then validated and committed by the store."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from steelyard.engine.state.fleet import Fleet
from steelyard.engine.state.record_type import TOKEN_LENGTH, RecordType
from steelyard.engine.state.usage import Counters
from steelyard.messages.audit import AuditEntry


class Savepoint(NamedTuple):
    """The lengths of a transaction's logs at one moment."""

    write_count: int
    bound_count: int
    event_count: int


class Transaction:
    """Guards and writes. The store commits the writes only if every guard holds.

    versions  each record that was read still has this token ("" if it was absent)
    limits    no counter in `deltas` rises above this
    bounds    before the transaction, the counter (owner, name) lies in this inclusive range
    barrier   nothing was written since the mirror caught up, and no decision made
              before this transaction may be committed after it
    """

    __slots__ = (
        "_savepoint_log",
        "audit_entry",
        "barrier",
        "bounds",
        "claim_count",
        "deltas",
        "events",
        "fleet",
        "limits",
        "undo_log",
        "user",
        "versions",
        "writes",
    )

    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self.versions: dict[str, str] = {}
        self.limits: Counters = {}
        self.bounds: list[tuple[str, str, int, int]] = []
        self.barrier = False
        # The new text of each record; "" deletes it.
        self.writes: dict[str, str] = {}
        self.deltas: Counters = {}
        # The text of each written record before the transaction.
        self.undo_log: dict[str, str | None] = {}
        # History events.
        self.events: list[Any] = []
        # The instances that it places or moves, for metrics.
        self.claim_count = 0
        # The sender as the broker validated it, and the operator's change that this transaction makes.
        self.user: str | None = None
        self.audit_entry: AuditEntry | None = None
        # From the first savepoint on: each written key, with its previous entry in `writes`.
        self._savepoint_log: list[tuple[str, str | None]] | None = None

    def check_deadline(self) -> None:
        """Raise DeadlineExceededError if the call has used up its CPU time."""
        self.fleet.deadline.check_expiry()

    def guard_version(self, key: str) -> str | None:
        """Return the text of the record `key`, and commit only if no other worker has changed it."""
        text = self.fleet.records.get(key)
        if key not in self.versions:
            self.versions[key] = text[:TOKEN_LENGTH] if text else ""
        return text

    def read_record[T](self, record_type: RecordType[T], name: str = "") -> T | None:
        """Return a decoded copy of a record, or None if it is absent, and guard its version."""
        text = self.guard_version(record_type.prefix + name)
        return record_type.decode_record(text) if text else None

    def write_record[T](
        self, record_type: RecordType[T], name: str, record: T | None, old_record: T | None = None
    ) -> None:
        """Set a record, or delete it with None. `old_record`, if given, is its current value, decoded."""
        text = "" if record is None else record_type.encode_record(next(self.fleet.version_tokens), record)
        self.write_text(record_type.prefix + name, text, record, old_record)

    def write_text(self, key: str, text: str, record: Any = None, old_record: Any = None) -> None:
        """Set the encoded record `key`; "" deletes it. For the rest, see `Fleet.apply_record`."""
        self._log_write(key, text)
        self.fleet.apply_record(key, text, record, self.deltas, old_record)

    def write_plain_instances(
        self, host: str, texts: dict[str, str], resources: list[dict[str, int]]
    ) -> None:
        """Create the encoded instance records `texts`. See `Fleet.add_plain_instances`."""
        for key, text in texts.items():
            self._log_write(key, text)
        self.fleet.add_plain_instances(host, texts, resources, self.deltas)

    def _log_write(self, key: str, text: str) -> None:
        if key not in self.undo_log:
            self.undo_log[key] = self.guard_version(key)
        if self._savepoint_log is not None:
            self._savepoint_log.append((key, self.writes.get(key)))
        self.writes[key] = text

    def guard_counter(
        self, owner: str, name: str, *, max_increase: int = 0, allow_decrease: bool = False
    ) -> None:
        """Commit only if other workers have raised a counter by at most `max_increase`.

        Unless `allow_decrease`, they must not have lowered it either.
        """
        observed_value = self.fleet.get_counter(owner, name) - self.deltas.get(owner, {}).get(name, 0)
        self.bounds.append(
            (owner, name, 0 if allow_decrease else observed_value, observed_value + max_increase)
        )

    def guard_increases(self, owner: str, max_increases: dict[str, int]) -> None:
        """Commit only if other workers have raised each counter by at most its value in `max_increases`."""
        counters, deltas = self.fleet.counters.get(owner, {}), self.deltas.get(owner, {})
        self.bounds += [
            (owner, name, 0, counters.get(name, 0) - deltas.get(name, 0) + max_increase)
            for name, max_increase in max_increases.items()
        ]

    @contextmanager
    def override_usage(self, usage: Counters) -> Iterator[None]:
        """Add `usage` to the mirror's counters within the block, to ask what would fit. Write nothing there.

        Guards that are added meanwhile still refer to the real counters.
        """
        self.fleet.apply_usage(usage, 1, self.deltas)
        try:
            yield
        finally:
            self.fleet.apply_usage(usage, -1, self.deltas)

    def merge_writes(self, later: Transaction) -> None:
        """Take over the writes of `later`, without its guards, so that `roll_back` undoes both."""
        for key, text in later.undo_log.items():
            self.undo_log.setdefault(key, text)
            self.writes[key] = later.writes[key]
        self.barrier |= later.barrier

    def create_savepoint(self) -> Savepoint:
        """Return a marker for `rollback_to`. Savepoints nest, and need no release."""
        if self._savepoint_log is None:
            self._savepoint_log = []
        return Savepoint(len(self._savepoint_log), len(self.bounds), len(self.events))

    def rollback_to(self, savepoint: Savepoint) -> None:
        """Undo the writes, bounds and events since `savepoint`. Version guards and limits stay."""
        log = self._savepoint_log or []
        while len(log) > savepoint.write_count:
            key, previous_write = log.pop()
            if previous_write is None:
                del self.writes[key]
                self.fleet.apply_record(key, self.undo_log.pop(key), None, self.deltas)
            else:
                self.writes[key] = previous_write
                self.fleet.apply_record(key, previous_write, None, self.deltas)
        del self.bounds[savepoint.bound_count :], self.events[savepoint.event_count :]

    def roll_back(self) -> None:
        """Undo every write in the mirror. Later transactions must have been rolled back first."""
        for key, text in reversed(self.undo_log.items()):
            self.fleet.apply_record(key, text)
        self.barrier, self._savepoint_log, self.audit_entry = False, None, None
        self.undo_log.clear()
        self.writes.clear()
        self.deltas.clear()
        self.limits.clear()
        self.bounds.clear()
