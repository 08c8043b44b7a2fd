"""Weighs the sum of each metric in `weight_setting` times its ratio."""

import math

import numpy as np

from steelyard.engine.rules.context import RequestContext
from steelyard.engine.state.columns import Column, Operand, Rows
from steelyard.engine.weighers.base import RawWeights, Weigher
from steelyard.messages.errors import InvalidRequest

# Reported as fractions, but Nova weighs them as whole percents.
_PERCENT_METRICS = {f"cpu.{part}percent" for part in ("", "user.", "kernel.", "idle.", "iowait.")}


def parse_ratios(setting: str) -> dict[str, float]:
    ratios: dict[str, float] = {}
    for term in filter(str.strip, setting.split(",")):
        name, _, ratio_text = map(str.strip, term.partition("="))
        try:
            ratio_value = float(ratio_text)
        except ValueError:
            ratio_value = math.nan
        if not name or not abs(ratio_value) <= 1e18:
            raise InvalidRequest(f"metrics.weight_setting: expected name=number, got {term.strip()!r}")
        ratios[name] = ratios.get(name, 0.0) + ratio_value
    return ratios


def build_raw_weights(context: RequestContext) -> RawWeights | None:
    settings = context.fleet.config.metrics
    terms = [
        (name, context.fleet.get_metric_column(name), ratio) for name, ratio in context.metric_ratios.items()
    ]

    def sum_nova_metrics(rows: Rows) -> Column:
        multiplier = context.multipliers["metrics"]
        is_weighted = (multiplier if isinstance(multiplier, float) else multiplier.take(rows)) != 0
        total, unavailable_mask = np.zeros(len(rows)), np.zeros(len(rows), bool)
        for name, column, ratio in terms:
            values = np.trunc(column.take(rows) * 100) if name in _PERCENT_METRICS else column.take(rows)
            missing_mask = np.isnan(values)
            total += np.where(missing_mask, 0, values) * ratio
            unavailable_mask |= missing_mask & is_weighted & (ratio != 0)
        return np.where(unavailable_mask, settings.weight_of_unavailable, total)

    if not terms:
        return None
    if context.uses_nova_scoring:
        return RawWeights(sum_nova_metrics, cache_key="nova metrics")
    return RawWeights(
        [Operand(column, ratio) for _, column, ratio in terms],
        missing_score=None if settings.required else settings.weight_of_unavailable,
    )


METRICS = Weigher("metrics", 1.0, build_raw_weights, "MetricsWeigher")
