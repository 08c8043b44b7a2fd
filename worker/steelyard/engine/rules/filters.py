"""The filters that allocate nothing: liveness, location, traits, tags and metrics."""

from collections.abc import Iterator

import numpy as np

from steelyard.engine.rules.base import Filter
from steelyard.engine.rules.context import RequestContext
from steelyard.engine.rules.tag_plan import describe_strategy
from steelyard.engine.state.columns import Column


def iter_filters(context: RequestContext) -> Iterator[Filter]:
    fleet, ask, move_source = context.fleet, context.ask, context.move_source
    hosts = fleet.hosts
    yield Filter("down", hosts.up.__getitem__, "are down", is_static=True)
    yield Filter("disabled", hosts.enabled.__getitem__, "are disabled", is_static=True)
    if ask.zone is not None:
        yield Filter(
            "zone",
            lambda rows: hosts.zone.match_value(ask.zone, rows),
            f"are not in zone {ask.zone}",
            name=ask.zone,
            is_static=True,
        )
    if move_source and not move_source.may_leave_cell:
        yield Filter(
            "cell",
            lambda rows: hosts.cell.match_value(move_source.cell, rows),
            "are in another cell",
            name=move_source.cell,
            is_static=True,
        )
    for trait_options in (*((trait,) for trait in ask.required_traits or ()), *(ask.any_traits or ())):
        yield _build_trait_filter(context, trait_options, is_required=True)
    for trait in ask.forbidden_traits or ():
        yield _build_trait_filter(context, (trait,), is_required=False)
    for strategy, tag in context.tag_plan.pool_strategies if "DISK_GB" in context.resources else ():
        if tag.kind == "storage" and strategy.strategy == "require":
            pooled_mask = context.free_capacity.get_pooled_mask("DISK_GB")
            pass_mask = np.zeros(hosts.size, bool) if pooled_mask is None else pooled_mask
            yield Filter(
                "tag",
                pass_mask.__getitem__,
                f"have only their own disk, which lacks {describe_strategy(strategy)}",
                resource="DISK_GB",
                name=tag.name,
                source=strategy.source,
                is_static=True,
            )
    yield from context.tag_plan.filters
    if "metrics" in context.multipliers and fleet.config.metrics.required:
        for name in context.metric_ratios:
            yield _build_metric_filter(fleet.get_metric_column(name), name)


def _build_trait_filter(
    context: RequestContext, trait_options: tuple[str, ...], *, is_required: bool
) -> Filter:
    traits, name = context.fleet.hosts.traits, " or ".join(trait_options)
    return Filter(
        "trait",
        lambda rows: traits.match_predicate(
            lambda host_traits: host_traits.isdisjoint(trait_options) != is_required
        )[rows],
        f"{'lack' if is_required else 'have forbidden'} trait {name}",
        name=name,
        is_static=True,
    )


def _build_metric_filter(metric: Column, name: str) -> Filter:
    return Filter(
        "metric",
        lambda rows: ~np.isnan(metric[rows]),
        f"lack metric {name}",
        name=name,
        minimum=(metric, -np.inf),
    )
