"""Sums up the usage of many settled instances at once, which is several times faster than one by one.

Most instance records differ only in their version token and their host. The rest of the text, its
template, is decoded once.
"""

from collections.abc import Iterable, Iterator
from typing import Final, NamedTuple

import numpy as np
from msgspec.structs import replace

from steelyard.engine.state.groups import list_memberships
from steelyard.engine.state.host_table import HostTable
from steelyard.engine.state.pools import PoolTable
from steelyard.engine.state.quotas import QuotaLimits, compute_quota_usage
from steelyard.engine.state.record_type import TOKEN_LENGTH, encode_json
from steelyard.engine.state.records import INSTANCE, Instance
from steelyard.engine.state.request_histogram import InstanceSize, SizeHistogram
from steelyard.engine.state.usage import Counters, add_usage, compute_usage

# An instance's text is its token, then `[[["`, then the host of its first allocation.
_HOST_OFFSET: Final = TOKEN_LENGTH + 4
_MAX_CACHED_TEMPLATES: Final = 100_000


class _Charge(NamedTuple):
    """What an instance of `size` adds to its own host, and to pools and quotas."""

    size: InstanceSize
    host_usage: dict[str, int]
    shared_usage: Counters


class InstanceBatch:
    """Collects instances that one known host lists, and that are charged only to plain counters."""

    def __init__(self, hosts: HostTable, pools: PoolTable, quota_limits: QuotaLimits) -> None:
        self._hosts, self._pools, self._quota_limits = hosts, pools, quota_limits
        # A key with a backslash could equal the escaped text of another.
        self._row_by_key = {key: row for key, row in hosts.row_by_key.items() if "\\" not in key}
        # These three lists are parallel.
        self._keys: list[str] = []
        self._rows: list[int] = []
        self._charge_indices: list[int] = []
        # The group key and row of each group member.
        self.memberships: list[tuple[str, int]] = []
        self._charges: list[_Charge] = []
        self._charge_index_by_key: dict[bytes, int] = {}
        # By pool set, then template: the index of its charge, and its group key.
        self._templates: list[dict[str, tuple[int, str | None]]] = [{} for _ in pools.pool_sets]
        self._template_count = 0

    def add_instances(self, records: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str]]:
        """Add the eligible instances among `records`, and yield the records that must be applied singly."""
        row_by_key, pool_set_indices = self._row_by_key, self._pools.pool_set_index_by_host
        keys, rows, charge_indices = self._keys, self._rows, self._charge_indices
        for key, text in records:
            if key[0] == INSTANCE.prefix:
                host, _, template = text[_HOST_OFFSET:].partition('"')
                if (row := row_by_key.get(host)) is not None:
                    pool_set_index = pool_set_indices.get(host, 0)
                    if entry := self._templates[pool_set_index].get(template) or self._decode_template(
                        text, host, pool_set_index, template
                    ):
                        keys.append(key)
                        rows.append(row)
                        charge_indices.append(entry[0])
                        if entry[1]:
                            self.memberships.append((entry[1], row))
                        continue
            yield key, text

    def decode_ineligible_instances(self, records: Iterable[tuple[str, str]]) -> Iterator[Instance]:
        """Add the eligible instances among `records`, and yield the others that have an allocation."""
        for key, text in self.add_instances(records):
            if key[0] == INSTANCE.prefix and (instance := INSTANCE.decode_record(text)).allocations:
                yield instance

    def iter_keys_by_row(self) -> Iterator[tuple[int, list[str]]]:
        rows = np.array(self._rows, np.intp)
        keys = np.fromiter(self._keys, object, len(rows))[np.argsort(rows)]
        start = 0
        for row, count in enumerate(np.bincount(rows).tolist()):
            yield row, keys[start : start + count].tolist()
            start += count

    def count_sizes(self, histogram: SizeHistogram) -> None:
        for charge, count in zip(self._charges, self._count_charges(), strict=True):
            histogram.count_instance(charge.size, count)

    def compute_usage(self) -> Counters:
        """Return the total usage of the instances."""
        rows, charge_indices = np.array(self._rows, np.intp), np.array(self._charge_indices, np.intp)
        usage_by_row: list[dict[str, int]] = [{} for _ in range(self._hosts.size)]
        for name in sorted({name for charge in self._charges for name in charge.host_usage}):
            amounts = np.array([charge.host_usage.get(name, 0) for charge in self._charges], np.int64)
            totals = np.zeros(len(usage_by_row), np.int64)
            np.add.at(totals, rows, amounts[charge_indices])
            for host_usage, total in zip(usage_by_row, totals.tolist(), strict=True):
                if total:
                    host_usage[name] = total
        usage = {key: amounts for key, amounts in zip(self._hosts.keys, usage_by_row, strict=True) if amounts}
        return usage | self.compute_shared_usage()

    def compute_shared_usage(self) -> Counters:
        """Return the instances' total usage of pools and quotas."""
        usage: Counters = {}
        for charge, count in zip(self._charges, self._count_charges(), strict=True):
            add_usage(usage, charge.shared_usage, count)
        return usage

    def _count_charges(self) -> list[int]:
        counts: list[int] = np.bincount(np.array(self._charge_indices, np.intp)).tolist()
        return counts

    def _decode_template(
        self, text: str, host: str, pool_set_index: int, template: str
    ) -> tuple[int, str | None] | None:
        """Return and cache the entry for `_templates`, or return None if the instance is not eligible."""
        instance = INSTANCE.decode_record(text)
        if (
            not instance.is_plain
            or (allocation := instance.allocations[0]).claimed_at
            or allocation.host != host
        ):
            return None
        quota_usage = compute_quota_usage(instance, self._quota_limits)
        charge_key = encode_json((pool_set_index, replace(allocation, host=""), quota_usage))
        charge_index = self._charge_index_by_key.setdefault(charge_key, len(self._charges))
        if charge_index == len(self._charges):
            usage = compute_usage(instance, self._pools) | quota_usage
            self._charges.append(_Charge(InstanceSize.from_allocation(allocation), usage.pop(host), usage))
        entry = charge_index, list_memberships(instance)[0][0] if instance.group else None
        if self._template_count < _MAX_CACHED_TEMPLATES:
            self._templates[pool_set_index][template] = entry
            self._template_count += 1
        return entry
