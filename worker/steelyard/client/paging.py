"""Pagination."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Protocol

from steelyard.messages import limits

# One iteration of the event loop starts a call, and the next publishes it.
_ITERATIONS_TO_PUBLISH = 2


class _Page(Protocol):
    @property
    def next(self) -> str | int | None: ...


async def iter_pages[P: _Page](method: Callable[..., Awaitable[P]], **params: Any) -> AsyncIterator[P]:
    """Yield each page of `method(**params)`, a client method that takes `after`, such as `list_hosts`."""
    page = await method(after=None, **params)
    while page.next is not None:
        # A worker builds the next page while the caller processes this one.
        next_page = asyncio.ensure_future(method(after=page.next, **params))
        try:
            for _ in range(_ITERATIONS_TO_PUBLISH):
                await asyncio.sleep(0)
            yield page
            page = await next_page
        finally:
            next_page.cancel()
    yield page


async def fetch_newest[P: _Page](
    method: Callable[..., Awaitable[P]], field: str, limit: int, **params: Any
) -> P:
    """Return one page with up to `limit` items in `field`, from a method that takes `before`."""
    items: list[Any] = []
    before = None
    while True:
        page = await method(before=before, limit=min(limit - len(items), limits.PAGE_SIZE), **params)
        items += getattr(page, field)
        if (before := page.next) is None or len(items) >= limit:
            setattr(page, field, items)
            return page
