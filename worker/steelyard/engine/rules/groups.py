"""The members of a server group, counted by host and by scope for one decision."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Final

import numpy as np

from steelyard.engine.rules.base import Filter
from steelyard.engine.state.columns import Column, Mask, Rows
from steelyard.engine.state.fleet import Fleet
from steelyard.engine.state.groups import list_memberships
from steelyard.engine.state.records import Instance, build_group_key
from steelyard.messages.placing import Group

# A group on at most this many hosts is handled row by row. A larger one is held in columns, which are updated
# from the previous decision instead of being filled again.
_MAX_SPARSE_HOSTS: Final = 16


class GroupMembers:
    def __init__(
        self,
        fleet: Fleet,
        group: Group,
        counts_by_row: Mapping[int, int],
        previous: GroupMembers | None = None,
    ) -> None:
        """Use the object before `counts_by_row` changes. It may take over the columns of `previous`."""
        hosts = fleet.hosts
        self.group, self._counts_by_row = group, counts_by_row
        self.is_affinity = group.policy in ("affinity", "soft-affinity")
        self.is_hard = not group.policy.startswith("soft")
        self._hosts = hosts
        self._scope_column = (
            None if group.scope == "host" else hosts.rack if group.scope == "rack" else hosts.zone
        )
        # Code 0 stands for no rack or zone. Hosts that have it do not share a scope, so its count stays 0.
        self._scope_codes: Rows | None = None if self._scope_column is None else self._scope_column.codes
        # The counts by row and by scope, created on demand, and the state of the hosts that they reflect.
        self._columns: tuple[Column, Column] | None = None
        self._journal_position: int = hosts.journal.end
        self._spec_version: int = hosts.spec_version
        if (
            previous is not None
            and previous._counts_by_row is counts_by_row
            and previous._columns is not None
            and (previous.group, previous._spec_version) == (group, hosts.spec_version)
            and (rows := hosts.journal.get_dirty_rows(previous._journal_position, len(counts_by_row)))
            is not None
        ):
            self._columns, previous._columns = previous._columns, None
            self._update_columns(self._columns, rows)

    @classmethod
    def from_fleet(
        cls,
        fleet: Fleet,
        project: str | None,
        group: Group,
        excluded_instances: Iterable[Instance] = (),
        previous: GroupMembers | None = None,
    ) -> GroupMembers:
        """Count the members of `group`, except `excluded_instances`, which are about to move."""
        key, is_affinity = build_group_key(project, group.name), group.policy in ("affinity", "soft-affinity")
        counts_by_row = (fleet.groups.post_move_counts if is_affinity else fleet.groups.current_counts).get(
            key, {}
        )
        excluded_rows = [
            fleet.hosts.row_by_key[host]
            for instance in excluded_instances
            for membership_key, host, is_ignored in list_memberships(instance)
            if membership_key == key and not (is_ignored and is_affinity)
        ]
        if excluded_rows:
            counts_by_row = Counter(counts_by_row) - Counter(excluded_rows)
        return cls(fleet, group, counts_by_row, previous)

    def __bool__(self) -> bool:
        return bool(self._counts_by_row)

    @property
    def is_scope_undecided(self) -> bool:
        return self.is_hard and self.is_affinity and not self._counts_by_row

    def get_scopes(self, rows: Rows) -> Rows:
        return rows if self._scope_codes is None else self._scope_codes.take(rows)

    def count_members(self, rows: Rows) -> Column:
        """Return the number of members in the scope of each of `rows`."""
        return self._get_columns()[1].take(self.get_scopes(rows))

    def compute_soft_counts(self) -> Column:
        """Return, for every host, the member count that a soft policy weighs.

        A host without a rack or zone is a scope of its own. Under anti-affinity the members on a host add
        less than 1 to those of its scope, so that members also spread within a scope.
        """
        all_host_counts, scope_counts = self._get_columns()
        if self._scope_codes is None:
            return all_host_counts
        counts: Column = scope_counts.take(self._scope_codes)
        is_sparse = len(self._counts_by_row) <= _MAX_SPARSE_HOSTS
        rows = (
            np.array(list(self._counts_by_row), np.intp) if is_sparse else (all_host_counts > 0).nonzero()[0]
        )
        host_counts = all_host_counts[rows]
        extra_counts = host_counts * (self._scope_codes[rows] == 0)
        counts[rows] += (
            extra_counts if self.is_affinity else extra_counts + host_counts / (host_counts.sum() + 1)
        )
        return counts

    def get_soft_count_step(self) -> float:
        """Return the least difference between two unequal results of `compute_soft_counts`."""
        if self._scope_codes is None or self.is_affinity:
            return 1.0
        return 1 / (float(self._get_columns()[0].sum()) + 1)

    def build_filters(self) -> list[Filter]:
        if not self.is_hard:
            return []
        name, scope, max_members = self.group.name, self.group.scope, self.group.max_members
        masks_by_reason: dict[str, Mask] = {}
        if self._scope_codes is not None:
            masks_by_reason[f"have no {scope} for group {name}"] = self._scope_codes > 0
        if self and self.is_affinity:
            masks_by_reason[f"are not on the {scope} of affinity group {name}"] = self._find_hosts_with(1)
        elif self:
            reason = f"have no place left in their {scope} for anti-affinity group {name}"
            masks_by_reason[f"{reason} (at most {max_members})"] = ~self._find_hosts_with(max_members)
        return [
            Filter("group", mask.__getitem__, reason, name=name, is_columnar=True)
            for reason, mask in masks_by_reason.items()
        ]

    def _find_hosts_with(self, min_count: int) -> Mask:
        """Return the hosts whose scope has at least `min_count` members."""
        if self._scope_codes is None and len(self._counts_by_row) <= _MAX_SPARSE_HOSTS:
            mask = np.zeros(self._hosts.size, bool)
            for row, count in self._counts_by_row.items():
                mask[row] = count >= min_count
            return mask
        scope_mask: Mask = self._get_columns()[1] >= min_count
        if self._scope_codes is None:
            return scope_mask
        # A comparison is several times faster than a lookup.
        scopes = scope_mask.nonzero()[0]
        return (
            np.equal(self._scope_codes, scopes[0]) if len(scopes) == 1 else scope_mask.take(self._scope_codes)
        )

    def _get_columns(self) -> tuple[Column, Column]:
        if self._columns is None:
            host_counts = np.zeros(self._hosts.size)
            scope_counts = (
                host_counts if self._scope_column is None else np.zeros(len(self._scope_column.values))
            )
            self._columns = host_counts, scope_counts
            self._update_columns(self._columns, self._counts_by_row)
        return self._columns

    def _update_columns(self, columns: tuple[Column, Column], rows: Iterable[int]) -> None:
        host_counts, scope_counts = columns
        for row in rows:
            count = self._counts_by_row.get(row, 0)
            if self._scope_codes is not None and (code := self._scope_codes.item(row)):
                scope_counts[code] += count - host_counts.item(row)
            host_counts[row] = count
