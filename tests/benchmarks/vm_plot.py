"""Draws the results of vm_packing.py."""

from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure


def plot_refusals(percents: dict[str, dict[str, float]], output_path: Path) -> None:
    """`percents` is by policy and host sizes."""
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes, bar_width = figure.subplots(), 0.8 / len(percents)
    for index, (policy, by_hosts) in enumerate(percents.items()):
        positions = np.arange(len(by_hosts))
        bars = axes.bar(
            positions - 0.4 + (index + 0.5) * bar_width, list(by_hosts.values()), bar_width, label=policy
        )
        axes.bar_label(bars, fmt="%.2f", fontsize=8)
        axes.set_xticks(positions, [hosts.replace(",", " and ") for hosts in by_hosts])
    axes.set_xlabel("Host sizes, vCPUs x GiB")
    axes.set_ylabel("Requested vCPUs refused, % (lower is better)")
    axes.margins(y=0.1)
    axes.legend()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "steelyard"}):
        figure.savefig(output_path, metadata={"Date": None})
