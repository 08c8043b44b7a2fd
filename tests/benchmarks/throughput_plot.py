"""Plots the throughput of Steelyard and of the baselines."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from tests.benchmarks.throughput import Measurements


def plot_throughput(measurements: Measurements, baseline_rates: dict[str, float | None], path: Path) -> None:
    steelyard_rates = {f"Steelyard, {mode}": measurements[mode] for mode in ("bundled", "one call a message")}
    bars = sorted(
        (steelyard_rates | {"bare echo (places nothing)": measurements["echo"]} | baseline_rates).items(),
        key=lambda bar: bar[1] or 0,
    )
    bars = [(name, rate) for name, rate in bars if rate]
    figure = Figure(figsize=(7, 2.6), layout="constrained")
    axes = figure.subplots()
    bar_container = axes.barh(
        *zip(*bars, strict=True), color=["C0" if name in steelyard_rates else "0.6" for name, _ in bars]
    )
    axes.bar_label(bar_container, [f"{rate:,.{1 if rate < 10 else 0}f}" for _, rate in bars], padding=3)
    axes.margins(x=0.12)
    axes.set_xlabel("placements a second at 10,000 hosts")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "steelyard"}):
        figure.savefig(path, metadata={"Date": None})
