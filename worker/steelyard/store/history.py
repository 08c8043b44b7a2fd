"""Searches the decision history, in Redis or in memory."""

import re
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from itertools import islice
from typing import Any, Protocol

import msgspec

from steelyard.engine.api import Event, Transaction, to_decision, unpack_event
from steelyard.messages.base import normalize_host_name
from steelyard.messages.errors import InvalidRequest, NotFound
from steelyard.messages.history import Decision, History, HistoryPage, SetAside, SetAsideList, Why
from steelyard.store.redis_store import RedisStore, encode_msgpack, read_lua_script

# A search returns a partial page after this many events, so that it never blocks a worker for long.
_MAX_SCANNED_EVENTS = 20_000
_MAX_WHY_EVENTS = 100
_DECISION_OUTCOMES = ("placed", "refused", "preempted", "adopted")
_ARRAY_32_MARKER = b"\xdd"
_encode_into = msgspec.msgpack.Encoder().encode_into
# An event, and the cursor at which to continue after it.
EventWithCursor = tuple[str, Event]


class HistoryReader(Protocol):
    def iter_event_pages(
        self, before: str | None, instance: str | None
    ) -> AsyncIterator[Iterable[EventWithCursor]]:
        """Yield events older than the cursor `before`, newest first. It may skip all but `instance`."""

    async def list_rejected_messages(self) -> SetAsideList: ...


async def query_history(
    reader: HistoryReader, method: str, params: Any
) -> Decision | HistoryPage | SetAsideList:
    """Run the wire method `method`, one with `reads_history`, and return its result struct."""
    return await _HANDLERS[method](reader, params)


class HistoryEntry:
    """The events of one commit: a MessagePack array of pairs of a transaction's index and its events."""

    def __init__(self) -> None:
        self._encoded_pairs = bytearray()
        self._pair_count = 0

    def add_events(self, transaction_index: int, events: list[Event]) -> None:
        _encode_into((transaction_index, events), self._encoded_pairs, -1)
        self._pair_count += 1

    def encode(self) -> bytes:
        """Return b"" if it has no events."""
        if not self._pair_count:
            return b""
        return _ARRAY_32_MARKER + self._pair_count.to_bytes(4) + self._encoded_pairs


async def _find_latest_decision(reader: HistoryReader, request: Why) -> Decision:
    """Return the latest decision, other than an abandoned move, with the events that followed it."""
    events: list[Decision] = []
    is_move_abandoned = False
    async for page in reader.iter_event_pages(None, request.instance):
        for _, event in page:
            if event[1] == request.instance:
                events.append(to_decision(event))
                if (
                    event[2] in _DECISION_OUTCOMES
                    or (event[2] == "moved" and not is_move_abandoned)
                    or len(events) == _MAX_WHY_EVENTS
                ):
                    return _attach_later_events(events)
                is_move_abandoned = event[2] == "move_abandoned" or (
                    is_move_abandoned and event[2] != "moved"
                )
    if not events:
        raise NotFound(
            f"the history holds no decision about {request.instance!r}; it keeps only the latest ones"
        )
    return _attach_later_events(events)


def _attach_later_events(newest_first: list[Decision]) -> Decision:
    decision, *decision.later_events = reversed(newest_first)
    return decision


async def _search_history(reader: HistoryReader, request: History) -> HistoryPage:
    result_page, scanned_count = HistoryPage([]), 0
    async for page in reader.iter_event_pages(request.before, request.instance):
        for cursor, event in page:
            scanned_count += 1
            if request.instance in (None, event[1]) and request.outcome in (None, event[2]):
                decision = to_decision(event)
                matches_host = request.host is None or normalize_host_name(
                    request.host
                ) == normalize_host_name(decision.host or "")
                if matches_host and request.project in (None, decision.ask and decision.ask.project):
                    result_page.decisions.append(decision)
            if len(result_page.decisions) == request.limit or scanned_count == _MAX_SCANNED_EVENTS:
                result_page.next = cursor
                return result_page
    return result_page


# The keys are the released wire method names.
_HANDLERS: dict[str, Callable[[HistoryReader, Any], Awaitable[Decision | HistoryPage | SetAsideList]]] = {
    "why": _find_latest_decision,
    "history": _search_history,
    "list_set_aside": lambda reader, _: reader.list_rejected_messages(),
}

_MAX_REJECTED_MESSAGES = 1_000
_decode_events = msgspec.msgpack.Decoder(list[tuple[int, list[Event]]]).decode


class RedisHistory:
    def __init__(self, store: RedisStore) -> None:
        self._store = store
        self._search_script = store.redis.register_script(read_lua_script("search_history"))

    async def iter_event_pages(
        self, before: str | None, instance: str | None
    ) -> AsyncIterator[Iterator[EventWithCursor]]:
        """A cursor is an entry's id and an event's index in that entry."""
        cursor = re.fullmatch(r"([0-9]{1,18}-0):([0-9]{1,9})", before or "")
        if before is not None and cursor is None:
            raise InvalidRequest("before: pass back the `next` of an earlier page")
        start_id = cursor[1].encode() if cursor else b"+"
        while start_id:
            start_id, entries = await self._search_script(
                [self._store.build_key("history")], [start_id, instance or ""]
            )
            for entry in entries:
                yield _iter_entry_events(
                    entry, int(cursor[2]) if cursor and entry[0].decode() == cursor[1] else None
                )

    async def list_rejected_messages(self) -> SetAsideList:
        encoded_messages = await self._store.redis.lrange(self._store.build_key("set_aside"), 0, -1)
        return SetAsideList([msgspec.json.decode(item, type=SetAside) for item in encoded_messages])

    async def record_rejected_messages(self, messages: list[SetAside]) -> None:
        async with self._store.redis.pipeline(transaction=False) as pipeline:
            pipeline.lpush(self._store.build_key("set_aside"), *map(msgspec.json.encode, messages))
            pipeline.ltrim(self._store.build_key("set_aside"), 0, _MAX_REJECTED_MESSAGES - 1)
            await pipeline.execute()


def _iter_entry_events(entry: Any, before_index: int | None) -> Iterator[EventWithCursor]:
    failed_indices = set(msgspec.msgpack.decode(entry[2]))
    events = [
        event
        for transaction_index, transaction_events in _decode_events(entry[1])
        if transaction_index not in failed_indices
        for event in transaction_events
    ]
    for event_index in reversed(range(len(events))[:before_index]):
        yield f"{entry[0].decode()}:{event_index}", events[event_index]


_MAX_EVENTS = 50_000


class InMemoryHistory:
    def __init__(self) -> None:
        self._events: deque[bytes] = deque(maxlen=_MAX_EVENTS)
        self._total_event_count = 0

    def record_events(self, transaction: Transaction) -> None:
        self._events.extend(map(encode_msgpack, transaction.events))
        self._total_event_count += len(transaction.events)

    async def iter_event_pages(
        self, before: str | None, instance: str | None
    ) -> AsyncIterator[Iterator[EventWithCursor]]:
        """A cursor is the number of earlier events."""
        if before is not None and not (before.isdecimal() and int(before) <= self._total_event_count):
            raise InvalidRequest("before: pass back the `next` of an earlier page")
        end = self._total_event_count if before is None else int(before)
        older_events = islice(reversed(self._events), self._total_event_count - end, None)
        instance_bytes = (instance or "").encode()
        yield (
            (str(cursor), unpack_event(encoded_event))
            for cursor, encoded_event in zip(reversed(range(end)), older_events, strict=False)
            if instance_bytes in encoded_event
        )

    async def list_rejected_messages(self) -> SetAsideList:
        return SetAsideList([])
