"""Moves into the blocks of reservations, and the blocks that must leave unavailable hosts."""

from collections.abc import Sequence

import numpy as np

from steelyard.engine.api import Mask
from steelyard.messages.admin import Nothing, SetHost
from steelyard.messages.admission import ReservationView
from steelyard.planning.instances import HostedInstance
from steelyard.planning.move_planner import Move, MovePlanner


class ReservationPlanner:
    def __init__(self, planner: MovePlanner) -> None:
        self._planner, self._engine, self._view = planner, planner.engine, planner.view
        self._initial_reservations = self._list_reservations()
        # Reservations without a project serve any move.
        self.failover_names = [item.name for item in self._initial_reservations if item.project is None]

    def disable_hosts(self, rows: Sequence[int]) -> None:
        """Disable those of `rows` that hold blocks, and place their unused blocks again, as workers do."""
        if rows := [row for row in rows if self._view.has_blocks(row)]:
            for row in rows:
                self._engine.execute("set_host", SetHost(self._view.host_names[row], enabled=False))
            self._engine.run_maintenance()

    def count_unplaced_blocks(self) -> dict[str, int]:
        """Return, by reservation, how many more blocks are unplaced than at the start."""
        initial_counts = {item.name: item.unplaced for item in self._initial_reservations}
        return {
            item.name: count
            for item in self._list_reservations()
            if (count := item.unplaced - initial_counts[item.name]) > 0
        }

    def move_into_blocks(
        self, move_group: Sequence[HostedInstance], name: str, target_mask: Mask
    ) -> list[Move]:
        """Move the instances into the unused blocks of reservation `name`. Return [] if they do not fit."""
        rows = np.array(self._view.list_block_rows(name), np.intp)
        for strict in (True, False):
            destinations = self._planner.filter_destinations(
                move_group, rows[target_mask[rows]], strict=strict
            )
            if moves := self._planner.move_instances(move_group, destinations, name):
                return moves
        return []

    def _list_reservations(self) -> list[ReservationView]:
        return list(self._engine.execute("list_reservations", Nothing()).reservations)
