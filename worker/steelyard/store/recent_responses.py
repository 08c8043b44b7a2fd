"""A copy of the fleet's stored responses, which keeps messages idempotent if Redis loses its disk."""

import time
from collections import deque

from steelyard.messages import limits
from steelyard.store.redis_store import NO_POSITION, RedisStore, StoreStatus

# About 80,000 placements and their releases.
MAX_BYTES = 32 * 1024 * 1024
_ENTRY_OVERHEAD_BYTES = 128
_PAGE_BYTES = 1024 * 1024


class RecentResponses:
    """Holds the response entries of recent commits. Only the store's scripts decode them."""

    def __init__(self) -> None:
        # Oldest first, each with the monotonic time at which it expires.
        self._entries: deque[tuple[bytes, float]] = deque()
        self._size_bytes = 0
        # The store's origin after the newest entry.
        self.origin = NO_POSITION

    def add_entries(self, status: StoreStatus) -> None:
        """Add the response entries of `status`, and drop those that have expired or exceed MAX_BYTES."""
        entries, now = self._entries, time.monotonic()
        for entry in status.response_entries:
            self.origin = status.origin
            entries.append((entry, now + limits.DEDUP_WINDOW_S))
            self._size_bytes += len(entry) + _ENTRY_OVERHEAD_BYTES
        while entries and (self._size_bytes > MAX_BYTES or entries[0][1] <= now):
            self._size_bytes -= len(entries.popleft()[0]) + _ENTRY_OVERHEAD_BYTES

    async def restore_entries(self, store: RedisStore) -> None:
        """Write the responses that `store` lacks, newest first."""
        page: list[tuple[bytes, float]] = []
        page_bytes = 0
        for entry, expires_at in reversed(self._entries):
            if (ttl_s := expires_at - time.monotonic()) > 0:
                page.append((entry, ttl_s))
                page_bytes += len(entry) + _ENTRY_OVERHEAD_BYTES
            if page_bytes >= _PAGE_BYTES:
                await store.restore_responses(page)
                page, page_bytes = [], 0
        if page:
            await store.restore_responses(page)
