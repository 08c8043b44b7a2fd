"""Site-specific filters and weighers, installed as entry points and enabled in the config."""

from collections.abc import Callable
from functools import cache
from importlib.metadata import entry_points
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steelyard.engine.rules.context import RequestContext
from steelyard.engine.state.columns import Column, Rows
from steelyard.messages.errors import Unavailable
from steelyard.messages.placing import Ask

FILTER_ENTRY_POINT_GROUP = "steelyard.filters"
WEIGHER_ENTRY_POINT_GROUP = "steelyard.weighers"


class Candidates:
    """The hosts passed to a plug-in. Each method returns a copy with one item per host, in one order."""

    def __init__(self, context: RequestContext, rows: Rows, *, is_filter: bool = False) -> None:
        """What a filter reads is recorded in `context`, so that the claim can guard it."""
        self._context, self._hosts, self._rows = context, context.fleet.hosts, rows
        self._is_filter = is_filter

    def __len__(self) -> int:
        return len(self._rows)

    def names(self) -> list[str]:
        return [self._hosts.names[row] for row in self._rows.tolist()]

    def label(self, key: str) -> list[str | None]:
        return [self._hosts.labels[row].get(key) for row in self._rows.tolist()]

    def zones(self) -> list[str | None]:
        return list(self._hosts.zone.to_object_array().take(self._rows))

    def racks(self) -> list[str | None]:
        return list(self._hosts.rack.to_object_array().take(self._rows))

    def has_trait(self, trait: str) -> NDArray[np.bool_]:
        return self._hosts.traits.match_predicate(lambda traits: trait in traits).take(self._rows)

    def metric(self, name: str) -> Column:
        """Return the metric `name`, with NaN for hosts that do not report it."""
        self._context.has_plugin_read_metrics |= self._is_filter
        return self._context.fleet.get_metric_column(name).take(self._rows)

    def capacity(self, resource_class: str) -> Column:
        return self._context.free_capacity.get_column(self._hosts.capacity, resource_class).take(self._rows)

    def free(self, resource_class: str) -> Column:
        if self._is_filter:
            self._context.plugin_free_classes.add(resource_class)
        return self._context.free_capacity.build_free_reader(resource_class)(self._rows)


@cache
def find_installed_plugins(group: str) -> dict[str, Callable[[], Callable[[Candidates, Ask], Any]]]:
    return {entry_point.name: entry_point.load for entry_point in entry_points(group=group)}


def call_plugin(group: str, name: str, context: RequestContext, rows: Rows) -> NDArray[Any]:
    """Return one value per row. Raise Unavailable on any failure, so a broken filter passes no host."""
    is_filter = group == FILTER_ENTRY_POINT_GROUP
    try:
        candidates = Candidates(context, rows, is_filter=is_filter)
        values = np.asarray(_load_plugin(group, name)(candidates, context.ask))
        if (
            values.shape != rows.shape
            or values.dtype.kind not in ("b" if is_filter else "biuf")
            or not np.isfinite(values).all()
        ):
            raise ValueError(f"expected one {'bool' if is_filter else 'finite number'} for each host")
    except (Exception, SystemExit) as error:
        raise Unavailable(f"plug-in {name} failed: {type(error).__name__}: {error}") from error
    return values


@cache
def _load_plugin(group: str, name: str) -> Callable[[Candidates, Ask], Any]:
    if name not in find_installed_plugins(group):
        raise LookupError("it is not installed in this worker's environment")
    return find_installed_plugins(group)[name]()
