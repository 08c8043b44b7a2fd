"""A fleet summary that costs three small calls to refresh, whatever the size of the fleet."""

import asyncio
from dataclasses import dataclass
from heapq import nsmallest

from steelyard.client.base import Client
from steelyard.messages.admin import HostView, Status
from steelyard.messages.history import Decision

HOSTS_PER_REFRESH = 500
MAX_ROWS = 50


@dataclass(frozen=True)
class FleetSummary:
    """`hosts` are the most severe cases among the `scanned_host_count` hosts read so far."""

    status: Status
    hosts: list[HostView]
    scanned_host_count: int
    decisions: list[Decision]


class FleetPoller:
    """Reads the next page of hosts at each poll, cyclically, and caches each page's most severe hosts."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._pages: list[tuple[int, list[HostView]]] = []
        self._page_index = 0
        self._cursor: str | None = None

    async def poll_summary(self) -> FleetSummary:
        status = await self._client.get_status()
        if status.lost:
            return FleetSummary(status, [], 0, [])
        history, _ = await asyncio.gather(self._client.history(limit=MAX_ROWS), self._read_next_page())
        # A host can move from one page to the next between two reads.
        hosts_by_name = {host.name: host for _, hosts in self._pages for host in hosts}
        scanned_host_count = min(sum(count for count, _ in self._pages), status.hosts)
        return FleetSummary(
            status,
            nsmallest(MAX_ROWS, hosts_by_name.values(), key=_get_severity_sort_key),
            scanned_host_count,
            history.decisions,
        )

    async def _read_next_page(self) -> None:
        page = await self._client.list_hosts(after=self._cursor, limit=HOSTS_PER_REFRESH)
        page_summary = (len(page.hosts), nsmallest(MAX_ROWS, page.hosts, key=_get_severity_sort_key))
        self._cursor = page.next
        if page.next is None:
            self._pages[self._page_index :], self._page_index = [page_summary], 0
        else:
            self._pages[self._page_index : self._page_index + 1] = [page_summary]
            self._page_index += 1


def get_peak_utilization(host: HostView) -> tuple[float, str]:
    """Return the highest utilization of `host`, from 0 to 1, and the name of that resource."""
    utilizations = [
        (host.used.get(name, 0) / capacity, name) for name, capacity in host.capacity.items() if capacity
    ]
    if total_memory_mb := sum(device.size.memory_mb for device in host.devices):
        utilizations.append(
            (sum(device.used.memory_mb for device in host.devices) / total_memory_mb, "GPU memory")
        )
    return max(utilizations, default=(0.0, ""))


def count_unhealthy_devices(host: HostView) -> int:
    return sum(device.enabled and not device.healthy for device in host.devices)


def _get_severity_sort_key(host: HostView) -> tuple[bool, bool, int, int, float]:
    """Disabled hosts sort last, because an operator already knows about them."""
    return (
        not host.enabled,
        host.up,
        -host.failed_builds,
        -count_unhealthy_devices(host),
        -get_peak_utilization(host)[0],
    )
