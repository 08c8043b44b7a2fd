"""Evaluates which hosts have each tag, and caches the results."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steelyard.engine.conditions import Condition, Field
from steelyard.engine.rules.host_fields import FREE_CLASSES, HostFields, is_dynamic_field
from steelyard.engine.rules.policies import RequestValues, TagStrategy, parse_config_condition
from steelyard.engine.state.columns import Mask, Rows
from steelyard.engine.state.fleet import Fleet
from steelyard.messages.base import normalize_host_name
from steelyard.messages.config import Config, Tag
from steelyard.messages.errors import InvalidRequest

HostReader = Callable[[Field, Rows], NDArray[Any]]
# Up to this many changed hosts, scalar evaluation is faster than numpy.
_MAX_SCALAR_UPDATE_ROWS = 6


class TagRule:
    """A tag of the config, with its condition parsed."""

    def __init__(self, tag: Tag) -> None:
        self.name, self.kind = tag.name, tag.kind
        self.default = TagStrategy.from_tag_default(tag)
        self.members = (
            {normalize_host_name(name) for name in tag.members} if tag.kind == "host" else set(tag.members)
        )
        self.condition: Condition | None = None
        if tag.when is not None:
            if tag.kind != "host":
                raise InvalidRequest(f"tags.{tag.name}.when: only a host tag may have a condition")
            condition = parse_config_condition(f"tags.{tag.name}.when", tag.when, with_host=True)
            self.condition = condition if tag.enabled else None
        self.condition_length = len(tag.when or "")
        self.fields = self.condition.fields if self.condition else frozenset()
        self.is_dynamic = any(map(is_dynamic_field, self.fields))
        self.request_fields = [field for field in self.fields if field.owner == "request"]
        self.resource_classes = {
            FREE_CLASSES[field.name] for field in self.fields if field.name in FREE_CLASSES
        }


def compile_tags(config: Config) -> dict[str, TagRule]:
    pool_kinds = {pool.name: pool.kind for pool in config.pools}
    for tag in config.tags:
        for member in tag.members if tag.kind != "host" else ():
            # A tag of the wrong kind would have no effect, which would leave a reserved pool unprotected.
            if pool_kinds.get(member, tag.kind) != tag.kind:
                raise InvalidRequest(f"tags.{tag.name}.members: {member!r} is not a {tag.kind} pool")
    return {tag.name: TagRule(tag) for tag in config.tags}


class TagIndex:
    """The hosts of each host tag. Valid for one generation of the host table.

    A tag that depends only on its host is cacheable: its column is evaluated again for changed hosts only.
    The defaults of all cacheable tags are summed, so that a request costs time only for its overrides.
    """

    def __init__(self, fleet: Fleet, tags: dict[str, TagRule], fields: HostFields) -> None:
        self.tags, self.fields, self.fleet = tags, fields, fleet
        self._hosts = hosts = fleet.hosts
        self._member_rows: dict[TagRule, Rows] = {}
        # Of cacheable tags that have a condition.
        self._columns: dict[TagRule, Mask] = {}
        self._dynamic_tags: list[TagRule] = []
        # The columns that dynamic tags read.
        self._field_columns: dict[Field, NDArray[Any]] = {}
        self._journal_position, self._spec_version = hosts.journal.end, hosts.spec_version
        self.default_score, self.default_exclusions = np.zeros(hosts.size), np.zeros(hosts.size, np.int16)
        self.is_allowed_by_default = np.ones(hosts.size, bool)
        # Among the tags that have a default: those that are not cacheable, and facts about the others.
        self.uncached_defaults: list[TagRule] = []
        self.dynamic_exclusions: list[TagRule] = []
        self.has_soft_defaults = self.has_excluding_defaults = False
        for tag in tags.values():
            if tag.default.strategy == "none":
                continue
            if not self.is_cacheable(tag):
                self.uncached_defaults.append(tag)
                continue
            self.has_soft_defaults |= bool(tag.default.weight)
            self.has_excluding_defaults |= not tag.default.weight
            if tag.is_dynamic and not tag.default.weight:
                self.dynamic_exclusions.append(tag)
            if tag.condition:
                self.get_column(tag)
            else:
                self._add_default(tag, self._get_member_rows(tag), 1)

    def is_cacheable(self, tag: TagRule) -> bool:
        return (
            tag.kind == "host"
            and not tag.request_fields
            and not tag.resource_classes & self.fleet.pools.served_classes
        )

    def get_column(self, tag: TagRule) -> Mask:
        """Return the hosts of the cacheable `tag`. `refresh_columns` updates the mask in place."""
        if not tag.condition:
            return self._build_member_mask(tag)
        if tag not in self._columns:
            self._columns[tag] = np.zeros(self._hosts.size, bool)
            self._update_rows([tag], np.arange(self._hosts.size))
            if tag.is_dynamic:
                self._dynamic_tags.append(tag)
                self._field_columns |= {field: self.fields.get_column(field) for field in tag.fields}
        return self._columns[tag]

    def refresh_columns(self) -> None:
        hosts = self._hosts
        if self._columns and self._journal_position != hosts.journal.end:
            changed_rows = hosts.journal.get_dirty_rows(self._journal_position, hosts.size // 4)
            has_spec_changed = self._spec_version != hosts.spec_version
            if (
                changed_rows is not None
                and len(changed_rows) <= _MAX_SCALAR_UPDATE_ROWS
                and not has_spec_changed
            ):
                for row in set(changed_rows):
                    self._update_row(row)
            else:
                rows = np.arange(hosts.size) if changed_rows is None else np.array(list(set(changed_rows)))
                self._update_rows(list(self._columns) if has_spec_changed else self._dynamic_tags, rows)
                self._field_columns = {field: self.fields.get_column(field) for field in self._field_columns}
            self._journal_position, self._spec_version = hosts.journal.end, hosts.spec_version

    def evaluate_tag(
        self, tag: TagRule, rows: Rows, request: RequestValues | None, read_field: HostReader | None = None
    ) -> Mask:
        """Return which `rows` have `tag`. `read_field` replaces the hosts' current fields."""
        read_host_field = read_field or self.fields.read_field
        values = {
            field: read_host_field(field, rows)
            if field.owner == "host"
            else request and request.read_field(field)
            for field in tag.fields
        }
        return self._compute_tag_mask(tag, rows, values.__getitem__)

    def _compute_tag_mask(self, tag: TagRule, rows: Rows, read_field: Callable[[Field], Any]) -> Mask:
        member_mask = self._build_member_mask(tag)[rows] if tag.members else np.zeros(len(rows), bool)
        return member_mask | tag.condition.evaluate(read_field) if tag.condition else member_mask

    def _get_member_rows(self, tag: TagRule) -> Rows:
        if tag not in self._member_rows:
            self._member_rows[tag] = self._hosts.build_mask(tag.members).nonzero()[0]
        return self._member_rows[tag]

    def _build_member_mask(self, tag: TagRule) -> Mask:
        mask = np.zeros(self._hosts.size, bool)
        mask[self._get_member_rows(tag)] = True
        return mask

    def _update_rows(self, tags: list[TagRule], rows: Rows) -> None:
        values = {
            field: self.fields.read_field(field, rows)
            for field in {tag_field for tag in tags for tag_field in tag.fields}
        }
        for tag in tags:
            old_mask, new_mask = (
                self._columns[tag][rows],
                self._compute_tag_mask(tag, rows, values.__getitem__),
            )
            if old_mask.tobytes() != new_mask.tobytes():
                self._set_tag_mask(tag, rows, new_mask, new_mask.astype(np.int16) - old_mask)

    def _update_row(self, row: int) -> None:
        read_field = {field: column.item(row) for field, column in self._field_columns.items()}.__getitem__
        for tag in self._dynamic_tags:
            assert tag.condition
            has_tag = tag.condition.evaluate_scalar(read_field) or self._hosts.keys[row] in tag.members
            if has_tag != self._columns[tag].item(row):
                self._set_tag_mask(tag, row, has_tag, 1 if has_tag else -1)

    def _set_tag_mask(self, tag: TagRule, rows: Rows | int, tag_mask: Mask | bool, delta: Any) -> None:
        self._columns[tag][rows] = tag_mask
        self._add_default(tag, rows, delta)

    def _add_default(self, tag: TagRule, rows: Rows | int, delta: Any) -> None:
        if tag.default.strategy == "exclude":
            self.default_exclusions[rows] += delta
            self.is_allowed_by_default[rows] = self.default_exclusions[rows] == 0
        elif tag.default.weight:
            self.default_score[rows] += tag.default.weight * delta
