"""Plans the moves that empty a set of hosts."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

import numpy as np

from steelyard.messages.base import Result, normalize_host_name
from steelyard.messages.errors import InvalidRequest, NotFound
from steelyard.planning.evacuation import Outcome, plan_evacuation
from steelyard.planning.instances import HostedInstance
from steelyard.planning.move_planner import Move, MoveOptions, MovePlanner, ProgressCallback, ignore_progress
from steelyard.planning.snapshot import Snapshot


class UnmovableInstance(Result):
    instance: str
    host: str
    reason: str
    name: str | None = None
    project: str | None = None


class DrainPlan(Result):
    """`unlisted` is each host's usage beyond its listed instances, which no plan can move.

    `zone_assumed`: a stuck instance was kept in its zone only because it may be pinned to it.
    `cold_move_possible`: a stuck instance has a destination if it may restart there.
    `shortfall` is the capacity that the stuck instances lack. `excluded` has the ids that were skipped.
    `unplaced_blocks` counts, by reservation, the hosts' blocks that fit nowhere else.
    """

    hosts: list[str]
    moves: list[Move]
    stuck: list[UnmovableInstance]
    unknown_policies: list[str]
    unlisted: dict[str, dict[str, int]]
    zone_assumed: bool
    cold_move_possible: bool
    outcome: Outcome
    shortfall: dict[str, int]
    unplaced_blocks: dict[str, int]
    excluded: list[str]
    assumptions: list[str]


def select_hosts(
    snapshot: Snapshot, patterns: Sequence[str], racks: Sequence[str] = (), zones: Sequence[str] = ()
) -> list[int]:
    """Return the rows of the hosts that match every kind of selector given: name or glob, rack, and zone."""
    if not (patterns or racks or zones):
        raise InvalidRequest("name the hosts to drain, or give --rack or --zone")
    view = snapshot.view
    known_rows = sorted(np.flatnonzero(view.known).tolist(), key=view.host_names.__getitem__)
    rows: list[int] = [] if patterns else known_rows
    for pattern in patterns:
        if view.find_row(pattern) is not None or not {"*", "?", "["}.intersection(pattern):
            rows.append(snapshot.require_row(pattern))
        elif matches := [
            row
            for row in known_rows
            if fnmatchcase(normalize_host_name(view.host_names[row]), normalize_host_name(pattern))
        ]:
            rows += matches
        else:
            raise NotFound(f"no host matches {pattern!r}")
    for scope, names, get_name in (("zone", zones, view.get_zone), ("rack", racks, view.get_rack)):
        if missing_names := set(names) - set(map(get_name, rows)):
            subject = "no host" if len(rows) == len(known_rows) else "no selected host"
            raise NotFound(f"{subject} is in {scope} {min(missing_names)!r}")
        rows = [row for row in rows if not names or get_name(row) in names]
    return list(dict.fromkeys(rows))


def plan_drain(
    snapshot: Snapshot,
    rows: Sequence[int],
    options: MoveOptions,
    on_progress: ProgressCallback = ignore_progress,
) -> DrainPlan:
    """Plan the moves that empty the hosts `rows`, and apply them to `snapshot`."""
    view, planner = snapshot.view, MovePlanner(snapshot, options)
    source_mask = np.zeros(view.row_count, bool)
    source_mask[list(rows)] = True
    movable, stuck, excluded = list[HostedInstance](), list[UnmovableInstance](), list[str]()

    def record_stuck(instance: HostedInstance, row: int, reason: str) -> None:
        name, project = instance.listing.name, instance.record.project
        stuck.append(UnmovableInstance(instance.id, view.host_names[row], reason, name, project))

    for row in rows:
        for instance in planner.resolver.list_instances(row):
            if planner.is_excluded(instance):
                excluded.append(instance.id)
            elif blocker := planner.find_move_blocker(instance):
                record_stuck(instance, row, blocker)
            else:
                movable.append(instance)
    has_blocked_instance = bool(stuck)
    evacuation = plan_evacuation(planner, movable, view.known & ~source_mask, options.timeout_s, on_progress)
    reasons: dict[object, str] = {}
    is_cold_move_possible = False
    for instance in evacuation.stuck:
        key = (
            planner.build_preview(instance).cache_key,
            planner.get_platform_key(instance),
            instance.group_key and (instance.group_key, instance.row),
        )
        if key not in reasons:
            reasons[key] = planner.explain_refusal(instance, source_mask, "are being drained")
            valid_rows = planner.build_preview(instance).rank_hosts(np.flatnonzero(~source_mask))
            is_cold_move_possible |= not options.allow_cold and bool(
                (
                    planner.check_compatibility(instance, valid_rows, allow_cold=True)
                    & ~planner.check_compatibility(instance, valid_rows, allow_cold=False)
                ).any()
            )
        record_stuck(instance, instance.row, reasons[key])
    return DrainPlan(
        hosts=[view.host_names[row] for row in rows],
        moves=evacuation.moves,
        stuck=stuck,
        unknown_policies=sorted({item.record.group or "" for item in movable if item.is_policy_unknown}),
        unlisted={view.host_names[row]: usage for row in rows if (usage := snapshot.get_unlisted_usage(row))},
        zone_assumed=any(map(planner.is_zone_assumed, evacuation.stuck)),
        cold_move_possible=is_cold_move_possible,
        outcome="impossible" if has_blocked_instance else evacuation.outcome,
        shortfall=evacuation.shortfall,
        unplaced_blocks=evacuation.unplaced_blocks,
        excluded=excluded,
        assumptions=planner.list_assumptions(movable),
    )
