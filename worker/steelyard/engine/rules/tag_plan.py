"""The effect of the tags on one request: filters, and the raw values of the `tag` weigher."""

from typing import Any

import numpy as np

from steelyard.engine.rules.base import Filter
from steelyard.engine.rules.policies import Overrides, RequestValues, TagStrategy
from steelyard.engine.rules.tags import HostReader, TagIndex, TagRule
from steelyard.engine.state.columns import Column, Mask, Operand, Rows

_STRATEGY_PARTICIPLES = {
    "prefer": "preferred",
    "avoid": "avoided",
    "exclude": "excluded",
    "require": "required",
}


def describe_strategy(strategy: TagStrategy) -> str:
    return f"tag {strategy.tag} ({_STRATEGY_PARTICIPLES[strategy.strategy]} by {strategy.source})"


class TagPlan:
    """Its size depends on the overrides and the uncached tags, not on the number of cacheable defaults."""

    def __init__(self, tag_index: TagIndex, overrides: Overrides, request: RequestValues) -> None:
        self.tag_index, self._request = tag_index, request
        self._overrides = {strategies[0].tag: strategies for strategies in overrides}
        # The `tag` weigher's raw value is the sum of these operands and of the uncached soft tags.
        self.score_operands = [Operand(tag_index.default_score)] if tag_index.has_soft_defaults else []
        self.uncached_soft_tags: list[tuple[float, TagRule]] = []
        self.pool_strategies: list[tuple[TagStrategy, TagRule]] = []
        self.filters: list[Filter] = []
        self.reads_pools = False
        self._lifted_exclusions: list[Mask] = []
        self._hard_overrides: list[tuple[bool, Mask]] = []
        self._dynamic_hard_strategies = [
            (tag.default, tag) for tag in tag_index.dynamic_exclusions if tag.name not in self._overrides
        ]
        defaults: dict[str, tuple[TagStrategy, ...]] = {
            tag.name: (tag.default,) for tag in tag_index.uncached_defaults
        }
        for name, strategies in (defaults | self._overrides).items():
            tag = tag_index.tags[name]
            if tag.kind != "host":
                self.pool_strategies += [(strategy, tag) for strategy in strategies]
            elif tag_index.is_cacheable(tag):
                self._add_override(tag, strategies)
            else:
                self._add_uncached_tag(tag, strategies)
            if tag.is_dynamic:
                self._dynamic_hard_strategies += [
                    (strategy, tag) for strategy in strategies if not strategy.weight
                ]
        if tag_index.has_excluding_defaults or self._hard_overrides:
            combined_filter = Filter(
                "tag", self._filter_by_cached_tags, "", is_columnar=True, list_parts=self._list_cached_filters
            )
            if not self._lifted_exclusions and not self._hard_overrides:
                combined_filter = combined_filter._replace(
                    minimum=(tag_index.is_allowed_by_default, 1), refresh=tag_index.refresh_columns
                )
            self.filters.insert(0, combined_filter)
        self.dynamic_filter_fields = {
            field for _, tag in self._dynamic_hard_strategies for field in tag.fields
        }

    def estimate_bytes(self) -> int:
        """Return roughly how much memory the plan retains."""
        tag_index = self.tag_index
        strategy_count = (
            len(self._overrides) + len(tag_index.uncached_defaults) + len(tag_index.dynamic_exclusions)
        )
        return 2_000 + 600 * strategy_count + len(self._overrides) * tag_index.fleet.hosts.size

    def build_dynamic_filters(self, read_field: HostReader) -> list[Filter]:
        """Return the filters that depend on usage, evaluated on the fields that `read_field` returns."""
        return [
            self._build_filter(strategy, tag, read_field) for strategy, tag in self._dynamic_hard_strategies
        ]

    def measure_dynamic_conditions(self) -> int:
        """Return the total length, in characters, of the conditions of `build_dynamic_filters`."""
        return sum(tag.condition_length for _, tag in self._dynamic_hard_strategies)

    def compute_uncached_scores(self, rows: Rows) -> Column:
        scores = np.zeros(len(rows))
        for weight, tag in self.uncached_soft_tags:
            scores += weight * self.tag_index.evaluate_tag(tag, rows, self._request)
        return scores

    def build_notes(self, rows: Rows) -> list[list[str]]:
        """Return, for each of `rows`, descriptions of its preferred and avoided tags."""
        notes: list[list[str]] = [[] for _ in rows]
        for strategy, tag in self._list_host_strategies():
            if strategy.weight:
                for index in np.flatnonzero(self.tag_index.evaluate_tag(tag, rows, self._request)).tolist():
                    notes[index].append(describe_strategy(strategy))
        return notes

    def _list_host_strategies(self) -> list[tuple[TagStrategy, TagRule]]:
        tags = self.tag_index.tags
        defaults: dict[str, tuple[TagStrategy, ...]] = {
            name: (tag.default,) for name, tag in tags.items() if tag.default.strategy != "none"
        }
        return [
            (strategy, tags[name])
            for name, strategies in (defaults | self._overrides).items()
            for strategy in strategies
            if tags[name].kind == "host"
        ]

    def _list_cached_filters(self) -> list[Filter]:
        return [
            self._build_filter(strategy, tag)
            for strategy, tag in self._list_host_strategies()
            if not strategy.weight and self.tag_index.is_cacheable(tag)
        ]

    def _add_override(self, tag: TagRule, strategies: tuple[TagStrategy, ...]) -> None:
        """Record how `strategies` differ from the default of the cacheable `tag`."""
        tag_mask = self.tag_index.get_column(tag)
        if weight := sum(strategy.weight for strategy in strategies) - tag.default.weight:
            self.score_operands.append(Operand(tag_mask, float(weight)))
        if tag.default.strategy == "exclude":
            self._lifted_exclusions.append(tag_mask)
        self._hard_overrides += [
            (strategy.strategy == "require", tag_mask) for strategy in strategies if not strategy.weight
        ]

    def _add_uncached_tag(self, tag: TagRule, strategies: tuple[TagStrategy, ...]) -> None:
        reads_pools = not tag.resource_classes.isdisjoint(self.tag_index.fleet.pools.served_classes)
        self.reads_pools |= reads_pools
        for strategy in strategies:
            if strategy.weight:
                self.uncached_soft_tags.append((float(strategy.weight), tag))
            else:
                self.filters.append(self._build_filter(strategy, tag)._replace(is_costly=not reads_pools))

    def _filter_by_cached_tags(self, rows: Any) -> Mask:
        self.tag_index.refresh_columns()
        exclusion_counts = self.tag_index.default_exclusions[rows]
        for tag_mask in self._lifted_exclusions:
            exclusion_counts = exclusion_counts - tag_mask[rows]
        pass_mask: Mask = exclusion_counts == 0
        for is_required, tag_mask in self._hard_overrides:
            pass_mask &= tag_mask[rows] == is_required
        return pass_mask

    def _build_filter(
        self, strategy: TagStrategy, tag: TagRule, read_field: HostReader | None = None
    ) -> Filter:
        is_required = strategy.strategy == "require"
        return Filter(
            "tag",
            lambda rows: self.tag_index.evaluate_tag(tag, rows, self._request, read_field) == is_required,
            f"{'lack' if is_required else 'have'} {describe_strategy(strategy)}",
            name=tag.name,
            source=strategy.source,
        )
