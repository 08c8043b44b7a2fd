"""Finds the destinations of instances, and moves them on a snapshot. The engine validates each move."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import asdict, replace

from steelyard.engine.api import Mask, MovePreview, Rows
from steelyard.messages.base import Result
from steelyard.messages.errors import Conflict, NoValidHost, QuotaExceeded
from steelyard.messages.placing import FinishMove, GroupPolicy, Search, SelectDestinations
from steelyard.messages.rejections import Rejection, format_rejections
from steelyard.planning.compatibility import CompatibilityIndex, Incompatibility
from steelyard.planning.groups import GroupIndex
from steelyard.planning.instances import HostedInstance, InstanceResolver, is_zone_pin_unknown
from steelyard.planning.snapshot import Snapshot

# Receives the number of completed steps and the total.
type ProgressCallback = Callable[[int, int], object]


def ignore_progress(completed_count: int, total_count: int) -> None:
    """The default ProgressCallback."""


@dataclass(frozen=True)
class MoveOptions:
    # If None, an instance keeps its zone only if it may be pinned to it.
    keep_zone: bool | None = None
    allow_cross_cell: bool = False
    # By group name: the policy to assume where none is known.
    policies: Mapping[str, GroupPolicy] = field(default_factory=dict)
    excluded_ids: Collection[str] = ()
    allow_cold: bool = False
    # The solver's time limit.
    timeout_s: float = 5.0


class Move(Result):
    """`together` counts the instances that must move in one request. `policy` is None if unknown.

    `notes` says why a move is not `live`, and what else it gives up. `request` holds the fields to
    pass to `select_destinations` besides the ids and the destination.
    """

    instance: str
    source: str
    destination: str
    zone: str | None
    resources: dict[str, int]
    group: str | None
    policy: GroupPolicy | None
    together: int
    name: str | None = None
    project: str | None = None
    group_name: str | None = None
    live: bool = True
    notes: list[str] = []
    request: Search = Search()


class MovePlanner:
    def __init__(self, snapshot: Snapshot, options: MoveOptions) -> None:
        self.snapshot, self.engine, self.view, self.options = (
            snapshot,
            snapshot.engine,
            snapshot.view,
            options,
        )
        self.resolver, self.groups = InstanceResolver(snapshot, options.policies), GroupIndex(self.view)
        self._compatibility = CompatibilityIndex(self.view)
        self._reads_request_fields = self.engine.reads_request_fields
        self._total_capacity = {name: column.sum().item() for name, column in self.view.capacity.items()}

    def is_excluded(self, instance: HostedInstance) -> bool:
        return instance.id in self.options.excluded_ids

    def is_zone_assumed(self, instance: HostedInstance) -> bool:
        """Return whether the instance keeps its zone only because it may be pinned to it."""
        has_zone = self.view.get_zone(instance.row) is not None
        return self.options.keep_zone is None and has_zone and is_zone_pin_unknown(instance)

    def find_move_blocker(self, instance: HostedInstance) -> str | None:
        """Return why no move can be planned regardless of capacity, or None."""
        allocations = instance.record.get_all_allocations()
        if self.view.is_victim(instance.id):
            return "it has been preempted: stop and release it"
        if instance.record.duplicate_of:
            return f"it is a further listing of {instance.record.duplicate_of}, which several hosts report"
        if len(allocations) == 1:
            return None
        host_names = [self.view.host_names[self.view.get_row(item.host)] for item in allocations]
        if instance.record.destination:
            return f"it is moving from {host_names[0]} to {host_names[-1]}: finish that move first"
        return f"several hosts report it: {', '.join(host_names)}"

    def build_move_groups(self, instances: Iterable[HostedInstance]) -> list[list[HostedInstance]]:
        """Group the members of each affinity group, which move in one request. The largest come first."""
        move_groups: dict[object, list[HostedInstance]] = {}
        for instance in sorted(instances, key=lambda instance: self._compute_size([instance]), reverse=True):
            rule = instance.group_rule
            has_affinity = rule is not None and rule.policy in ("affinity", "soft-affinity")
            key = (
                (instance.group_key, rule, self.view.get_zone(instance.row)) if has_affinity else instance.id
            )
            move_groups.setdefault(key, []).append(instance)
        return sorted(move_groups.values(), key=self._compute_size, reverse=True)

    def build_preview(self, instance: HostedInstance) -> MovePreview:
        return self.engine.build_move_preview(instance.record, self._build_request([instance]))

    def build_move_signature(self, instance: HostedInstance) -> Hashable:
        """Return a key that costs much less than a preview. Equal keys imply the same valid hosts."""
        allocation, row, ask, view = instance.record.allocations[0], instance.row, instance.ask, self.view
        if allocation.devices or allocation.numa or allocation.reservation or allocation.pool_by_class:
            return instance.id
        # Only conditions and plug-ins read these.
        owner = (instance.record.project, instance.group_rule) if self._reads_request_fields else None
        return (
            tuple(allocation.resources.items()),
            allocation.pools and msgspec.json.encode(allocation.pools),
            ask and msgspec.json.encode(replace(ask, project=None, group=None)),
            owner,
            instance.listing.flavor,
            instance.listing.pinned_zone,
            view.get_host_class(row),
            self._compatibility.get_platform_code(row),
        )

    def get_platform_key(self, instance: HostedInstance) -> tuple[int, frozenset[str]]:
        """Return the source host's platform code and the models of the instance's devices."""
        models = (
            self._compatibility.get_device_model(instance.row, use.id)
            for use in instance.record.allocations[0].devices
        )
        return self._compatibility.get_platform_code(instance.row), frozenset(filter(None, models))

    def check_compatibility(self, instance: HostedInstance, rows: Rows, *, allow_cold: bool) -> Mask:
        """Return which hosts of `rows` have the CPU, hypervisor and GPU model that the instance needs."""
        mask = np.ones(len(rows), bool)
        for incompatibility in self._list_incompatibilities(instance, allow_cold=allow_cold):
            mask &= ~incompatibility.mask[rows]
        return mask

    def filter_destinations(self, move_group: Sequence[HostedInstance], rows: Rows, *, strict: bool) -> Rows:
        """Return the hosts of `rows` that satisfy compatibility and hard group rules, in that order.

        If `strict`, a host must also keep the group's spread and not require a cold move.
        """
        for instance in move_group:
            allow_cold = self.options.allow_cold and not strict
            rows = rows[
                (rows != instance.row) & self.check_compatibility(instance, rows, allow_cold=allow_cold)
            ]
        if key := (instance := move_group[0]).group_key:
            member_counts = self.groups.count_other_members(move_group, key)
            rows = rows[self.groups.check_rules(self.groups.list_hard_rules(instance), member_counts, rows)]
            if strict:
                rows = rows[self.groups.check_spread(instance, rows)]
        return rows

    def move_instances(
        self, move_group: Sequence[HostedInstance], rows: Rows, reservation: str | None = None
    ) -> list[Move]:
        """Move the instances to hosts among `rows` and finish the moves. Return [] if the engine refuses."""
        if not len(rows):
            return []
        request, names = (
            replace(self._build_request(move_group), reservation=reservation),
            self.view.host_names,
        )
        fields: dict[str, Any] = asdict(request) | {"force_hosts": tuple(names[row] for row in rows.tolist())}
        instance_ids = tuple(instance.id for instance in move_group)
        spread_masks = [self.groups.check_spread(instance, rows) for instance in move_group]
        try:
            selections = self.engine.execute(
                "select_destinations", SelectDestinations(instances=instance_ids, move=True, **fields)
            ).selections
        except NoValidHost, Conflict, QuotaExceeded:
            return []
        moves = []
        for instance, selection, spread_mask in zip(move_group, selections, spread_masks, strict=True):
            self.engine.execute("finish_move", FinishMove(instance.id, "destination"))
            self.engine.mark_instance_running(instance.id)
            row = self.view.get_row(selection.host)
            notes = [f"cold: {reason}" for reason in self._list_cold_reasons(instance, row)]
            is_live = not notes
            if instance.listing.task_state:
                notes.append(f"wait for task {instance.listing.task_state}")
            if not spread_mask[rows == row].all():
                notes.append("reduces the group's spread")
            if reservation:
                notes.append(f"uses reservation {reservation}")
            elif instance.reservation:
                notes.append(f"leaves reservation {instance.reservation}")
            rule = None if instance.is_policy_unknown else instance.group_rule
            moves.append(
                Move(
                    instance=instance.id,
                    source=names[instance.row],
                    destination=selection.host,
                    zone=selection.zone,
                    resources=instance.resources,
                    group=instance.record.group,
                    policy=rule.policy if rule else None,
                    together=len(move_group),
                    name=instance.listing.name,
                    project=instance.record.project,
                    group_name=self.resolver.display_names.get(instance.record.group or ""),
                    live=is_live,
                    notes=notes,
                    request=replace(request, group=rule),
                )
            )
        return moves

    def explain_refusal(self, instance: HostedInstance, source_mask: Mask, source_reason: str) -> str:
        """Return why the instance has no destination outside `source_mask`."""
        preview = self.build_preview(instance)
        rejections = preview.list_rejections([(source_reason, source_mask)])
        rows = preview.rank_hosts(np.flatnonzero(self.view.known & ~source_mask))
        incompatibilities = self._list_incompatibilities(instance, allow_cold=self.options.allow_cold)
        exclusions = [(item.reason, item.mask) for item in incompatibilities]
        if key := instance.group_key:
            member_counts = self.groups.count_other_members([instance], key)
            exclusions += [
                (
                    f"share a {rule.scope} with another member of group {rule.name}",
                    ~self.groups.check_rules([rule], member_counts, np.arange(self.view.row_count)),
                )
                for rule in self.groups.list_hard_rules(instance)[1:]
            ]
        for reason, mask in exclusions:
            if count := int(mask[rows].sum()):
                rejections.insert(0, Rejection("trait", count, reason))
                rows = rows[~mask[rows]]
        if len(rows):
            rejections.insert(0, Rejection("group", len(rows), "lack capacity for the whole group"))
        return f"no host of {int(self.view.known.sum()):,} fits: {format_rejections(rejections)}"

    def list_assumptions(self, instances: Iterable[HostedInstance]) -> list[str]:
        """Return the fleet file's assumptions that affect moving `instances`."""
        resource_classes, flavors = set[str](), set[str | None]()
        for instance in instances if self.snapshot.assumptions else ():
            resource_classes.update(instance.resources)
            flavors.add(instance.flavor)
        return self.snapshot.list_assumptions(resource_classes, flavors)

    def _list_incompatibilities(self, instance: HostedInstance, *, allow_cold: bool) -> list[Incompatibility]:
        return [
            incompatibility
            for incompatibility in self._compatibility.list_incompatibilities(
                *self.get_platform_key(instance)
            )
            if not (allow_cold and incompatibility.is_live_only)
        ]

    def _list_cold_reasons(self, instance: HostedInstance, row: int) -> list[str]:
        has_other_platform = not self.check_compatibility(instance, np.array([row]), allow_cold=False).all()
        reasons = (instance.cold_reason, "another CPU or an older hypervisor" if has_other_platform else None)
        return list(filter(None, reasons))

    def _build_request(self, move_group: Sequence[HostedInstance]) -> Search:
        """Return the fields that the move adds to what the instances requested when they were placed."""
        fields: dict[str, Any] = {}
        for instance in move_group:
            for name, value in self.resolver.build_request_fields(instance, self.options.keep_zone).items():
                is_trait_list = name.endswith("_traits")
                fields[name] = tuple(sorted({*fields.get(name, ()), *value})) if is_trait_list else value
        first = move_group[0]
        request = Search(group=first.group_rule, allow_cross_cell=self.options.allow_cross_cell, **fields)
        models = self.get_platform_key(first)[1] if first.record.allocations[0].devices else None
        if not models or len(move_group) > 1:
            return request
        # `models` matches whole words, so a model whose name extends one of these must be excluded.
        longer_models = [
            other
            for other in sorted(self._compatibility.device_models - models)
            if any(model.casefold() in other.casefold() for model in models)
        ]
        entries = tuple(
            replace(
                entry, models=tuple(sorted(models)), exclude_models=(*entry.exclude_models, *longer_models)
            )
            for entry in self.engine.build_move_preview(first.record, request).ask.devices or ()
        )
        return replace(request, devices=entries or None)

    def _compute_size(self, move_group: Iterable[HostedInstance]) -> tuple[int, float]:
        """Return the device count and the summed fractions of the fleet's capacity, as a sort key."""
        device_count, capacity_fraction = 0, 0.0
        for instance in move_group:
            device_count += len(instance.record.allocations[0].devices)
            capacity_fraction += sum(
                amount / self._total_capacity[name]
                for name, amount in instance.resources.items()
                if self._total_capacity.get(name)
            )
        return device_count, capacity_fraction
