"""Builds the constraints of one decision: host lists, the source host of a move, and the group."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from steelyard.engine.rules.base import Filter
from steelyard.engine.rules.groups import GroupMembers
from steelyard.engine.scheduling.pipeline import NO_CONSTRAINTS, HostConstraints
from steelyard.engine.scheduling.request_cache import CompiledRequest, RequestCache
from steelyard.engine.state.columns import Rows
from steelyard.engine.state.host_table import HostTable
from steelyard.engine.state.records import Instance
from steelyard.messages.base import normalize_host_name
from steelyard.messages.placing import Search


def build_named_host_constraints(hosts: HostTable, request: Search) -> HostConstraints:
    if not request.force_hosts and not request.ignore_hosts:
        return NO_CONSTRAINTS
    filters = []
    if request.force_hosts:
        forced = hosts.build_mask(map(normalize_host_name, request.force_hosts))
        filters.append(
            Filter(
                "named",
                forced.__getitem__,
                "are not in force_hosts",
                partial(_format_unknown_host, hosts, request.force_hosts),
                name="force_hosts",
                is_columnar=True,
            )
        )
    if request.ignore_hosts:
        ignored = hosts.build_mask(map(normalize_host_name, request.ignore_hosts))
        filters.append(
            Filter(
                "named", (~ignored).__getitem__, "are in ignore_hosts", name="ignore_hosts", is_columnar=True
            )
        )
    return HostConstraints(filters)


def exclude_source_host(hosts: HostTable, constraints: HostConstraints, row: int) -> HostConstraints:
    mask = np.ones(hosts.size, bool)
    mask[row] = False
    source_filter = Filter(
        "named", mask.__getitem__, "are where the instance is now", name="allow_same_host", is_columnar=True
    )
    return constraints._replace(filters=[*constraints.filters, source_filter])


def add_group_constraints(
    request_cache: RequestCache,
    compiled_request: CompiledRequest,
    constraints: HostConstraints,
    moving_instances: Sequence[Instance],
) -> HostConstraints:
    """`moving_instances` holds the instance, if it moves, and then those that move after it."""
    group = compiled_request.ask.group
    if group is None:
        return constraints
    excluded_instances = (
        moving_instances if group.policy in ("affinity", "soft-affinity") else moving_instances[:1]
    )
    members = request_cache.last_members = GroupMembers.from_fleet(
        request_cache.fleet,
        compiled_request.ask.project,
        group,
        excluded_instances,
        request_cache.last_members,
    )
    return HostConstraints([*constraints.filters, *members.build_filters()], members)


def _format_unknown_host(hosts: HostTable, names: Iterable[str], rows: Rows) -> str:
    unknown_name = next((name for name in names if normalize_host_name(name) not in hosts.row_by_key), None)
    return f" (no host is named {unknown_name})" if unknown_name else ""
