"""An affinity group with no members starts in a scope that holds all of the request's."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from steelyard.engine.operations.moves import build_move_ask
from steelyard.engine.rules.base import Filter
from steelyard.engine.scheduling import capacity
from steelyard.engine.scheduling.pipeline import HostConstraints
from steelyard.engine.scheduling.request_cache import CompiledRequest, RequestCache
from steelyard.engine.state.records import Instance
from steelyard.messages.placing import Ask, Search

_GroupKey = tuple[str | None, str | None]


class AffinityScopeSearch:
    """The scope that one request selected for each of its groups, and the scopes that have failed."""

    def __init__(self) -> None:
        self._selected_scopes: dict[_GroupKey, int] = {}
        self._failed_scopes: defaultdict[_GroupKey, set[int]] = defaultdict(set)

    def record_scope(self, ask: Ask, scope: int) -> None:
        self._selected_scopes[_get_group_key(ask)] = scope

    def prepare_retry(self, ask: Ask) -> bool:
        """Exclude the scope that the failed attempt selected, if any: fit counts are only upper bounds."""
        selected_scopes, self._selected_scopes = self._selected_scopes, {}
        if _get_group_key(ask) not in selected_scopes:
            return False
        self._failed_scopes[_get_group_key(ask)].add(selected_scopes[_get_group_key(ask)])
        return True

    def exclude_failed_scopes(self, ask: Ask, host_constraints: HostConstraints) -> HostConstraints:
        """For requests whose fits cannot be counted in advance: those with a reservation or preemption."""
        members, failed_scopes = host_constraints.members, list(self._failed_scopes[_get_group_key(ask)])
        assert members is not None
        scope_filter = Filter(
            "group",
            lambda rows: ~np.isin(members.get_scopes(rows), failed_scopes),
            f"lack room in their {members.group.scope} for all of affinity group {members.group.name}",
            name=members.group.name,
        )
        return HostConstraints([*host_constraints.filters, scope_filter], members)

    def limit_to_feasible_scopes(
        self,
        request_cache: RequestCache,
        compiled_request: CompiledRequest,
        host_constraints: HostConstraints,
        request: Search,
        member_count: int,
        moving_instances: Sequence[Instance],
    ) -> HostConstraints:
        """Return `host_constraints` limited to scopes that fit `member_count` members, or the moving ones."""
        members, context, rows = (
            host_constraints.members,
            compiled_request.pipeline.context,
            compiled_request.pipeline.filter_hosts(host_constraints),
        )
        assert members is not None
        group = members.group
        moves = [build_move_ask(request_cache.fleet, instance, request) for instance in moving_instances]
        if all(
            ask == compiled_request.ask and move_source.row is None and not move_source.pool_requirements
            for ask, move_source in moves
        ):
            fit_counts = capacity.count_fits(context, rows, member_count)
            feasible_scopes = [
                scope
                for scope, total in capacity.count_fits_by_scope(context, fit_counts, members).items()
                if total.max_count >= member_count
            ]
        else:
            # A resize in place needs only what it asks beyond what it has.
            sizes = [
                {
                    name: amount - move_source.host_usage.get(name, 0)
                    for name, amount in (ask.resources or {}).items()
                }
                for ask, move_source in moves
            ]
            feasible_scopes = capacity.find_scopes_with_capacity(context, members, sizes)
        scopes = np.fromiter(
            set(feasible_scopes) - self._failed_scopes[_get_group_key(compiled_request.ask)], np.intp
        )
        valid_mask = np.zeros(request_cache.fleet.hosts.size, bool)
        valid_mask[rows] = True
        scope_filter = Filter(
            "group",
            # Invalid hosts pass, so that the rejection names the more specific rule that they fail.
            lambda candidate_rows: (
                np.isin(members.get_scopes(candidate_rows), scopes) | ~valid_mask[candidate_rows]
            ),
            f"lack room in their {group.scope} for all {member_count:,} of affinity group {group.name}",
            name=group.name,
        )
        return HostConstraints([*host_constraints.filters, scope_filter], members)


def _get_group_key(ask: Ask) -> _GroupKey:
    return ask.project, ask.group.name if ask.group else None
