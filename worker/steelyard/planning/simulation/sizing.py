"""Estimates how many hosts a workload needs, by adding a host at each refusal."""

from collections import Counter, deque
from collections.abc import Callable

import msgspec
import numpy as np
from msgspec.structs import replace

from steelyard.messages.admin import SetHost
from steelyard.messages.errors import NoValidHost, QuotaExceeded
from steelyard.messages.placing import SelectDestinations, Selections
from steelyard.planning.simulation.replay import WorkloadReplay
from steelyard.planning.snapshot import Snapshot
from steelyard.planning.utilization import Utilization
from steelyard.planning.workloads.model import Workload

MAX_ADDED_HOSTS = 1_000


def count_required_hosts(
    snapshot: Snapshot, workload: Workload, on_arrival: Callable[[int], object]
) -> int | None:
    """Return the number of hosts with which nothing is refused; None if over MAX_ADDED_HOSTS must be added.

    Requests that no further host can serve are ignored. `snapshot` is modified.
    """
    fleet = _GrowingFleet(snapshot, workload)
    WorkloadReplay(snapshot.engine, workload, on_arrival, fleet.place_request).run_events()
    return None if fleet.added_count > MAX_ADDED_HOSTS else len(fleet.used_hosts)


class _GrowingFleet:
    """It starts with the hosts in use, and as many idle ones as the workload's peak demand requires."""

    def __init__(self, snapshot: Snapshot, workload: Workload) -> None:
        self._snapshot, self._engine, view = snapshot, snapshot.engine, snapshot.view
        utilization, self.added_count = Utilization(view), 0
        in_use_mask, free = utilization.compute_in_use_mask(), view.free
        self.used_hosts = {view.host_names[row] for row in np.flatnonzero(in_use_mask).tolist()}
        # Pools and classes that only some hosts have are left to the refusals.
        demand = {
            name: amount - free[name][in_use_mask].clip(0).sum()
            for name, amount in _compute_peak_demand(workload).items()
            if np.array_equal(utilization.local_inventory_masks.get(name, ()), utilization.active_mask)
        }
        # By kind of host: its first host, which serves as a template, and those that are disabled for now.
        hosts_by_kind: dict[bytes, tuple[str, list[str]]] = {}
        for row in np.flatnonzero(utilization.active_mask).tolist():
            name, host = view.host_names[row], view.get_host(row)
            kind = msgspec.json.encode(host and host.spec and replace(host.spec, rack=None, labels={}))
            idle_names = hosts_by_kind.setdefault(kind, (name, []))[1]
            if in_use_mask[row]:
                continue
            if any(amount > 0 for amount in demand.values()):
                demand = {key: amount - free[key][row] for key, amount in demand.items()}
            else:
                idle_names.append(name)
                self._engine.execute("set_host", SetHost(name, enabled=False))
        self._kinds = deque(hosts_by_kind.values())
        self._unservable_requests: set[bytes] = set()

    def place_request(self, request: SelectDestinations) -> Selections:
        """Place the request, adding hosts if it is refused. Raise NoValidHost if that does not help."""
        try:
            return self._select_destinations(request)
        except NoValidHost:
            key = msgspec.json.encode((len(request.instances), replace(request, instances=("",))))
            if self.added_count > MAX_ADDED_HOSTS or key in self._unservable_requests:
                raise
            if (result := self._grow_fleet(request)) is None:
                self._unservable_requests.add(key)
                raise
            return result

    def _select_destinations(self, request: SelectDestinations) -> Selections:
        result: Selections = self._engine.execute("select_destinations", request)
        self.used_hosts.update(selection.host for selection in result.selections)
        return result

    def _grow_fleet(self, request: SelectDestinations) -> Selections | None:
        """Try each kind of host in rotation, idle ones before copies, until one lets the request succeed."""
        for kind in sorted(self._kinds, key=lambda kind: not kind[1]):
            (template_name, idle_names), savepoint = kind, self._engine.create_savepoint()
            placed_count, used_count = -1, 0
            while True:
                if used_count < len(idle_names):
                    self._engine.execute("set_host", SetHost(idle_names[used_count], enabled=True))
                else:
                    self._snapshot.add_hosts(1, template_name)
                used_count += 1
                try:
                    result = self._select_destinations(request)
                except QuotaExceeded:
                    break
                except NoValidHost as error:
                    previous_count, placed_count = (
                        placed_count,
                        request.instances.index(error.data["instance"]),
                    )
                    if placed_count <= max(previous_count, 0):
                        break
                else:
                    self._engine.release_savepoints()
                    self.added_count += max(used_count - len(idle_names), 0)
                    del idle_names[:used_count]
                    self._kinds.remove(kind)
                    self._kinds.append(kind)
                    return result
            self._engine.rollback_to(savepoint)
            self._engine.release_savepoints()
        return None


def _compute_peak_demand(workload: Workload) -> dict[str, int]:
    """Return the highest concurrent amount of each class, if nothing is refused."""
    events: list[tuple[float, int, dict[str, int]]] = []
    for timestamp, ask, lifetime, count, *_ in workload.arrivals:
        events.append((timestamp, count, ask.resources or {}))
        if lifetime is not None:
            events.append((timestamp + lifetime, -count, ask.resources or {}))
    current, peak = Counter[str](), Counter[str]()
    for _, count, resources in sorted(events, key=lambda event: event[:2]):
        for name, amount in resources.items():
            current[name] += count * amount
            peak[name] = max(peak[name], current[name])
    return peak
