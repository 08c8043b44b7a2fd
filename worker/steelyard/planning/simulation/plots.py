"""A simulation's plots, as SVG. They contain no user-supplied names: the report has the legend."""

import io
from collections.abc import Callable, Iterator
from itertools import cycle
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from steelyard.planning.simulation import Simulation
from steelyard.planning.simulation.sampling import Sample
from steelyard.planning.workloads.model import TIME_UNITS, select_time_unit

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")


class Plot(NamedTuple):
    title: str
    svg: bytes


def plot_utilization(simulation: Simulation) -> Iterator[Plot]:
    yield from _plot_fractions(simulation, "in use", lambda sample: sample.used, min_y_limit=1.02)
    yield _plot_series(simulation, "Hosts in use", lambda sample: sample.hosts_in_use)


def plot_rejections(simulation: Simulation) -> Iterator[Plot]:
    yield _plot_series(simulation, "Instances refused so far", lambda sample: sample.refused)


def plot_stranded_capacity(simulation: Simulation) -> Iterator[Plot]:
    return _plot_fractions(simulation, "stranded", lambda sample: sample.stranded, min_y_limit=0.05)


def _plot_fractions(
    simulation: Simulation,
    metric: str,
    get_fractions: Callable[[Sample], dict[str, float]],
    min_y_limit: float,
) -> Iterator[Plot]:
    for name in dict.fromkeys(name for run in simulation.runs for name in get_fractions(run.samples[0])):

        def get_fraction(sample: Sample, name: str = name) -> float:
            return get_fractions(sample).get(name, float("nan"))

        yield _plot_series(simulation, f"{name} {metric}", get_fraction, min_y_limit)


def _plot_series(
    simulation: Simulation, title: str, get_value: Callable[[Sample], float], min_y_limit: float | None = None
) -> Plot:
    """With `min_y_limit` the values are fractions, and the axis reaches at least that limit."""
    unit = select_time_unit(simulation.span_s) if simulation.span_s else "requests"
    unit_seconds = TIME_UNITS.get(unit, 1)
    figure = Figure(figsize=(4.8, 2.7))
    figure.subplots_adjust(left=0.13, right=0.97, bottom=0.17, top=0.96)
    axes = figure.subplots()
    for index, (run, color) in enumerate(zip(simulation.runs, cycle(COLORS))):
        times, values = (
            [sample.at / unit_seconds for sample in run.samples],
            [get_value(sample) for sample in run.samples],
        )
        # Later lines are thinner, so that equal runs both show.
        axes.plot(times, values, color=color, linewidth=max(2.4 - index, 1), marker="o" * (len(times) == 1))
    y_max = max(axes.dataLim.ymax * 1.05, min_y_limit or 1)
    axes.set(xlabel=unit, ylim=(-y_max / 50, y_max))
    if min_y_limit:
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=not min_y_limit, steps=[1, 2, 5, 10]))
    axes.grid(axis="y", color="#e5e5e5")
    axes.spines[["top", "right"]].set_visible(False)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return Plot(title, svg.getvalue())
