"""Draws allocation against demand."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

# Published by Weng et al., by list and then demand.
FGD = {"default": {100: 95.23, 130: 95.39}}
_MIN_DEMAND_PERCENT = 70


def plot_allocation_curves(list_name: str, curves: dict[str, dict[int, float]], output_path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for (policy, curve), style in zip(curves.items(), ("-", "--", ":"), strict=False):
        demands = [demand for demand in curve if demand >= _MIN_DEMAND_PERCENT]
        axes.plot(demands, [curve[demand] for demand in demands], style, label=policy)
    if list_name in FGD:
        axes.plot(list(FGD[list_name]), list(FGD[list_name].values()), "kx", label="FGD, as published")
    axes.set_title(f"Alibaba GPU trace 2023, {list_name} list")
    axes.set_xlabel("GPU demand offered, % of capacity")
    axes.set_ylabel("GPUs allocated, % of capacity")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "steelyard"}):
        figure.savefig(output_path, metadata={"Date": None})
