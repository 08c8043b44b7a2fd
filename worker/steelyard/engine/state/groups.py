"""Where the members of each group are."""

from steelyard.engine.state.records import Instance, build_group_key

# A group's key, a host's key, and whether affinity ignores the member on that host.
Membership = tuple[str, str, bool]
# A group's key, and the keys of the source and destination host of a member's move.
MemberMove = tuple[str, str, str]


def list_memberships(instance: Instance | None) -> list[Membership]:
    """Anti-affinity counts a member on every host that holds it. Affinity counts it on one host at most:
    its destination if it moves, and none while its listing may be older than its release.
    """
    if instance is None:
        return []
    is_ignored_by_member: dict[tuple[str, str], bool] = {}
    if instance.group:
        group = build_group_key(instance.project, instance.group)
        is_ignored = (
            instance.destination is not None or instance.released_at > 0 or bool(instance.duplicate_of)
        )
        for index, allocation in enumerate(instance.allocations):
            is_ignored_by_member[group, allocation.host] = is_ignored or index > 0
    destination = instance.destination
    if destination and destination.group:
        group = build_group_key(destination.project, destination.group)
        is_ignored_by_member[group, destination.allocations[0].host] = False
    return [(group, host, is_ignored) for (group, host), is_ignored in is_ignored_by_member.items()]


def list_member_moves(instance: Instance) -> list[MemberMove]:
    """Return the move of `instance` between two hosts, if it is in a group at its destination."""
    destination = instance.destination
    if destination is None or not destination.group:
        return []
    source_host, destination_host = instance.allocations[0].host, destination.allocations[0].host
    group = build_group_key(destination.project, destination.group)
    return [] if source_host == destination_host else [(group, source_host, destination_host)]


class GroupTable:
    """Member counts by group key and row."""

    def __init__(self) -> None:
        # As anti-affinity counts them.
        self.current_counts: dict[str, dict[int, int]] = {}
        # As affinity counts them.
        self.post_move_counts: dict[str, dict[int, int]] = {}
        # Moving members, by source row and destination row.
        self.move_counts: dict[str, dict[tuple[int, int], int]] = {}

    def update_member_count(self, group: str, row: int, is_ignored_by_affinity: bool, sign: int) -> None:
        _add_count(self.current_counts, group, row, sign)
        if not is_ignored_by_affinity:
            _add_count(self.post_move_counts, group, row, sign)

    def update_move_count(self, group: str, source_row: int, destination_row: int, sign: int) -> None:
        _add_count(self.move_counts, group, (source_row, destination_row), sign)


def _add_count[K](table: dict[str, dict[K, int]], group: str, key: K, sign: int) -> None:
    counts = table.setdefault(group, {})
    counts[key] = counts.get(key, 0) + sign
    if not counts[key]:
        del counts[key]
        if not counts:
            del table[group]
