"""Decided calls that are committed together, and their encoding for lua/commit.lua."""

from typing import Any

from steelyard.engine.api import Fleet, Transaction
from steelyard.messages.audit import AuditEntry
from steelyard.messages.errors import Error
from steelyard.service.rpc import RpcCall, RpcMessage
from steelyard.store.history import HistoryEntry
from steelyard.store.redis_store import CommitBatch, encode_msgpack


class PendingResult:
    """The outcome of a call on the mirror. It is not final until its transaction commits."""

    __slots__ = ("audit_entry", "call", "claim_count", "error", "is_stored", "is_waiting", "response")

    def __init__(self, call: RpcCall, response: str, error: Error | None, is_stored: bool) -> None:
        """With `is_stored`, the commit stores `response` for duplicates of the message."""
        self.call = call
        self.response = response
        self.error = error
        self.is_stored = is_stored
        # The response is not sent: the call waits for capacity, unless it turns out to be a duplicate.
        self.is_waiting = False
        # Those of its transaction.
        self.claim_count = 0
        self.audit_entry: AuditEntry | None = None


class Chunk:
    """Transactions that are applied to the mirror, in order, and are committed together."""

    def __init__(self, fleet: Fleet, expires_at: float, is_exclusive: bool) -> None:
        """It cannot commit after the monotonic time `expires_at`.

        An exclusive chunk commits only if no other worker has written since the mirror's position. It needs
        no guards, so each transaction is merged and freed at once, while its memory is in the CPU's cache.
        """
        self.expires_at = expires_at
        self.is_exclusive = is_exclusive
        self.merged_transaction = Transaction(fleet)
        self.transactions: list[Transaction] = [self.merged_transaction] if is_exclusive else []
        self.history_entry = HistoryEntry()
        # One for each added transaction. None if no call caused it.
        self.results: list[PendingResult | None] = []
        # The messages with a response to store, each with its index in the commit.
        self.message_indices: dict[RpcMessage, int] = {}
        self._changed_owners: set[str] = set()

    def add_transaction(self, transaction: Transaction, result: PendingResult | None = None) -> None:
        self.merged_transaction.merge_writes(transaction)
        for owner in transaction.deltas:
            self._changed_owners.add(owner)
        if not self.is_exclusive:
            self.transactions.append(transaction)
        if transaction.events:
            self.history_entry.add_events(len(self.results), transaction.events)
        self.results.append(result)
        if result is not None:
            result.claim_count, result.audit_entry = transaction.claim_count, transaction.audit_entry
            if (result.is_stored or result.is_waiting) and result.call.message not in self.message_indices:
                self.message_indices[result.call.message] = len(self.message_indices)

    def roll_back(self) -> None:
        self.merged_transaction.roll_back()
        for result in self.results:
            if result is not None:
                result.call.discard_response()

    def fill_batch(self, batch: CommitBatch) -> list[bytes | str]:
        """Put the transactions in `batch`. If it is exclusive, return them as further arguments instead."""
        batch.has_writes = bool(self.merged_transaction.writes)
        batch.has_barrier = self.merged_transaction.barrier
        batch.is_exclusive = self.is_exclusive or batch.has_barrier
        if batch.is_exclusive:
            return self._encode_final_values(batch)
        batch.transactions = self._encode_transactions()
        return []

    def _encode_final_values(self, batch: CommitBatch) -> list[bytes | str]:
        responses = [message.stored_responses.copy() for message in self.message_indices]
        for result in self.results:
            if result is not None and result.is_stored:
                message_responses = responses[self.message_indices[result.call.message]]
                message_responses.append(result.call.index)
                message_responses.append(result.response)
        arguments: list[bytes | str] = [encode_msgpack(self.merged_transaction.writes)]
        for message_responses in responses:
            arguments.append(encode_msgpack(message_responses))
        counters, emptied_owners = self.merged_transaction.fleet.counters, []
        for owner in self._changed_owners:
            if values := counters.get(owner):
                arguments.append(owner)
                arguments.append(encode_msgpack(values))
            else:
                emptied_owners.append(owner)
        batch.emptied_owners = emptied_owners
        return arguments

    def _encode_transactions(self) -> list[tuple[Any, ...]]:
        encoded: list[tuple[Any, ...]] = []
        for transaction, result in zip(self.transactions, self.results, strict=True):
            message_index, call_index, response = -1, 0, ""
            if result is not None and result.is_stored:
                message_index = self.message_indices[result.call.message]
                call_index, response = result.call.index, result.response
            if transaction.writes:
                encoded.append(
                    (
                        message_index,
                        call_index,
                        response,
                        transaction.writes,
                        transaction.deltas,
                        transaction.versions,
                        transaction.limits,
                        transaction.bounds,
                    )
                )
            else:
                encoded.append((message_index, call_index, response))
        return encoded
