"""Selects the nodes of one host for a request, together with its devices."""

from collections.abc import Hashable
from functools import partial

import numpy as np

from steelyard.engine.resources.devices import DeviceAllocator
from steelyard.engine.resources.devices.assignment import apply_device_uses
from steelyard.engine.resources.devices.capacity import count_disjoint_subsets
from steelyard.engine.resources.numa.fitting import build_uses, drop_attached_classes, find_nodes
from steelyard.engine.resources.numa.guest import GuestTopology
from steelyard.engine.resources.numa.nodes import count_node_fits
from steelyard.engine.resources.packing.costs import PackingCosts
from steelyard.engine.state.device_usage import DeviceUsage
from steelyard.engine.state.fleet import Fleet
from steelyard.engine.state.numa_topology import HostTopology, NodeState
from steelyard.messages.numa import NumaUse


class GuestPlacer:
    """Places `guest`. With `requires_locality`, attached classes and devices must be on its nodes.

    With `packing_costs`, a guest of one node takes the cheapest node instead of the least loaded.
    """

    def __init__(
        self,
        fleet: Fleet,
        guest: GuestTopology,
        device_allocator: DeviceAllocator | None,
        *,
        requires_locality: bool,
        packing_costs: PackingCosts | None = None,
    ) -> None:
        self._fleet, self._topologies = fleet, fleet.hosts.numa.topologies
        self._device_allocator = device_allocator
        self.guest, self._packing_costs = guest, packing_costs
        self._attached_classes = frozenset(guest.list_attached_classes())
        relaxed_guest = drop_attached_classes(guest)
        # Each has a guest and whether devices must be local. The last is the least strict.
        self._attempts = [(guest, True)]
        if not requires_locality:
            self._attempts += [(relaxed_guest, True), (guest, False), (relaxed_guest, False)]
        self.minimal_guest = self._attempts[-1][0]

    def has_fit(self, row: int) -> bool:
        host = self._topologies[row]
        return self._find_nodes(row, host.nodes, self._get_devices(row), *self._attempts[-1]) is not None

    def place_guest(self, row: int, devices: list[DeviceUsage] | None = None) -> tuple[NumaUse, ...] | None:
        """Return what the guest takes on the preferred nodes. `devices` replaces the host's devices."""
        host = self._topologies[row]
        nodes = host.nodes
        if len(nodes) > len(self.guest.nodes) or not self.guest.is_uniform:
            nodes = sorted(nodes, key=partial(self._rank_node, host), reverse=True)
            # A simulation passes `devices`. Its count does not depend on which single node is taken first.
            if self._packing_costs and devices is None and len(self.guest.nodes) == 1:
                costs = dict(
                    zip(
                        host.nodes,
                        self._packing_costs.compute_node_costs(np.array([row]))[0].tolist(),
                        strict=False,
                    )
                )
                nodes.sort(key=lambda node: (self._has_unrequested_units(host, node), costs[node]))
        for guest, has_local_devices in self._attempts:
            if selected := self._find_nodes(
                row, nodes, devices or self._get_devices(row), guest, has_local_devices
            ):
                return build_uses(host, self.guest, selected)
        return None

    def compute_fit_count(self, row: int) -> int | None:
        """Return how many guests fit in a row, or None if only `simulate_placements` can tell."""
        host, guest_node = self._topologies[row], self.guest.nodes[0]
        local_classes = self._attached_classes & host.attached_classes
        is_constrained = len(self.guest.nodes) > 1 or len(self._attempts) > 1
        if not self.guest.is_uniform or self._device_allocator or (local_classes and is_constrained):
            return None
        counts = [count_node_fits(node, guest_node) for node in host.nodes]
        for name in local_classes:
            amount = dict(self.guest.attached).get(name, 0) + dict(guest_node.attached).get(name, 0)
            counts = [
                min(count, max(node.free.get(name, 0), 0) // amount)
                for count, node in zip(counts, host.nodes, strict=True)
            ]
        count = count_disjoint_subsets(sorted(counts, reverse=True), len(self.guest.nodes))
        memory_mb = self.guest.memory_mb
        if count * memory_mb <= max(host.free_small_mb, 0):
            return count
        if guest_node.page_size in (None, "small", host.small_page_kb):
            return int(max(host.free_small_mb, 0)) // memory_mb
        return None if guest_node.page_size == "any" else count

    def simulate_placements(self, row: int, max_count: int) -> int:
        """Return how many guests fit, up to `max_count`, by placing them and then undoing it."""
        host, devices = self._topologies[row], self._get_devices(row)
        placements: list[tuple[NumaUse, ...]] = []
        try:
            while len(placements) < max_count and (uses := self.place_guest(row, devices)):
                self._fleet.deadline.check_expiry()
                if self._device_allocator:
                    assignment = self._device_allocator.find_assignment(
                        row, devices, {use.node for use in uses}
                    )
                    if assignment is None:
                        break
                    devices = apply_device_uses(devices, assignment.uses)
                host.add_uses(uses)
                placements.append(uses)
        finally:
            for uses in placements:
                host.add_uses(uses, -1)
        return len(placements)

    def build_signature(self, row: int) -> Hashable:
        """Return a key that is equal for hosts on which `simulate_placements` gives the same count."""
        host = self._topologies[row]
        nodes = (
            (node.id, node.shared_cpu_count, node.free_cpu_mask, node.core_masks, node.overcommit_mb,
             *node.free.items(), *node.pages_mb.items(), *node.free_pages_mb.values())
            for node in host.nodes
        )  # fmt: skip
        return (
            host.free_small_mb,
            self._device_allocator and self._device_allocator.build_signature(row),
            *nodes,
        )

    def _get_devices(self, row: int) -> list[DeviceUsage]:
        return self._fleet.hosts.devices.get_host_devices(row) if self._device_allocator else []

    def _find_nodes(
        self,
        row: int,
        nodes: list[NodeState],
        devices: list[DeviceUsage],
        guest: GuestTopology,
        has_local_devices: bool,
    ) -> list[NodeState] | None:
        accepts_nodes = None
        if self._device_allocator and has_local_devices:
            accepts_nodes = partial(self._device_allocator.has_local_fit, devices)
        return find_nodes(
            self._topologies[row], guest, nodes, accepts_nodes, self._fleet.deadline.check_expiry
        )

    def _has_unrequested_units(self, host: HostTopology, node: NodeState) -> bool:
        return bool(host.attached_classes) and any(
            node.free.get(name, 0) > 0 for name in host.attached_classes - self._attached_classes
        )

    def _rank_node(self, host: HostTopology, node: NodeState) -> tuple[int, ...]:
        """Return a sort key, highest first: the least loaded node, sparing those with unrequested units."""
        guest_node = self.guest.nodes[0]
        # Taking the nodes that fit the most keeps the nodes of a host available for multi-node guests.
        fit_count = count_node_fits(node, guest_node) if len(self.guest.nodes) > 1 else 0
        free_cpus = node.free_cpu_mask.bit_count() if guest_node.pcpus else node.free["VCPU"]
        return (
            fit_count,
            not self._has_unrequested_units(host, node),
            free_cpus,
            sum(node.free_pages_mb.values()),
        )
