"""Resolves each tag's strategy for a request: prefer, avoid, exclude or require."""

from collections import defaultdict
from typing import Any, NamedTuple

from steelyard.engine.conditions import Condition, Field, parse_condition
from steelyard.messages.config import Config, Tag
from steelyard.messages.errors import InvalidRequest
from steelyard.messages.placing import Ask

_PROJECT_FIELD = Field("request", "project")
COUNT_FIELD = Field("request", "count")
SIZE_CLASSES = {"cpu_count": "VCPU", "mem_size": "MEMORY_MB", "disk_gb": "DISK_GB"}
# The weight of a strategy from a policy or the request, relative to a tag's default.
_OVERRIDE_STRENGTH = 10
_SIGNS = {"prefer": 1, "avoid": -1}


class TagStrategy(NamedTuple):
    tag: str
    strategy: str
    strength: int
    source: str

    @property
    def weight(self) -> int:
        return self.strength * _SIGNS.get(self.strategy, 0)

    @classmethod
    def from_tag_default(cls, tag: Tag) -> TagStrategy:
        return cls(tag.name, tag.default, 1, "its default")


# For each overridden tag, the strategies that replace its default.
Overrides = tuple[tuple[TagStrategy, ...], ...]


class RequestValues(NamedTuple):
    """Reads the `request.` fields of conditions."""

    ask: Ask
    instance_count: int

    def read_field(self, field: Field) -> Any:
        if field.name in SIZE_CLASSES:
            return (self.ask.resources or {}).get(SIZE_CLASSES[field.name], 0)
        if field.key is not None:
            return (self.ask.labels or {}).get(field.key)
        return self.instance_count if field.name == "count" else getattr(self.ask, field.name)


def parse_config_condition(path: str, text: str, *, with_host: bool) -> Condition:
    try:
        return parse_condition(text, with_host=with_host)
    except InvalidRequest as error:
        raise InvalidRequest(f"{path}: {error}") from None


class Policies:
    def __init__(self, config: Config) -> None:
        self._tags = {tag.name: tag for tag in config.tags}
        self.fields: set[Field] = set()
        # Most policies match specific projects, so this index leaves few conditions to evaluate.
        self._policies_by_project: defaultdict[str | None, list[tuple[int, Condition, TagStrategy]]] = (
            defaultdict(list)
        )
        self._unscoped_policies: list[tuple[int, Condition, TagStrategy]] = []
        for rank, policy in enumerate(sorted(config.policies, key=lambda policy: -policy.priority)):
            if policy.tag not in self._tags:
                raise InvalidRequest(f"policies.{policy.name}.tag: no tag is named {policy.tag!r}")
            condition = parse_config_condition(f"policies.{policy.name}.when", policy.when, with_host=False)
            if not policy.enabled:
                continue
            self.fields |= condition.fields
            entry = (
                rank,
                condition,
                TagStrategy(policy.tag, policy.strategy, _OVERRIDE_STRENGTH, f"policy {policy.name}"),
            )
            if _PROJECT_FIELD not in condition.equalities:
                self._unscoped_policies.append(entry)
            for project in condition.equalities.get(_PROJECT_FIELD, ()):
                self._policies_by_project[project].append(entry)

    def resolve_overrides(self, request: RequestValues) -> Overrides:
        overrides_by_tag: dict[str, tuple[TagStrategy, ...]] = {}
        project_policies = self._policies_by_project.get(request.ask.project)
        for _, condition, strategy in (
            sorted(project_policies + self._unscoped_policies)
            if project_policies
            else self._unscoped_policies
        ):
            if strategy.tag not in overrides_by_tag and condition.evaluate(request.read_field):
                overrides_by_tag[strategy.tag] = (strategy,)
        for name, strategy_name in (request.ask.tags or {}).items():
            tag = self._tags.get(name)
            if tag is None:
                raise InvalidRequest(f"tags.{name}: the config has no such tag")
            requested = TagStrategy(name, strategy_name, _OVERRIDE_STRENGTH, "the request")
            if name not in overrides_by_tag and (tag.default != "exclude" or tag.on_request):
                overrides_by_tag[name] = (requested,)
            elif not requested.weight:
                # A required tag adds no weight, and an excluded one has none to add.
                current_strategies = overrides_by_tag.get(name) or (TagStrategy.from_tag_default(tag),)
                overrides_by_tag[name] = (
                    *(strategy for strategy in current_strategies if not strategy.weight),
                    requested,
                )
        return tuple(overrides_by_tag.values())
