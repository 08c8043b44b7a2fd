"""A simulation's tables, for the terminal and the report."""

import math

from steelyard.cli.output import format_count, print_line, print_table
from steelyard.planning.simulation import Simulation, SimulationRun
from steelyard.planning.simulation.sizing import MAX_ADDED_HOSTS
from steelyard.planning.workloads.model import TIME_UNITS, select_time_unit

Table = tuple[list[str], list[list[str | int | float | None]]]

_MAX_DISPLAYED_SIZES = 5


def format_headline(simulation: Simulation) -> str:
    duration_s = simulation.span_s
    unit = select_time_unit(duration_s)
    duration_text = f"over {duration_s / TIME_UNITS[unit]:,.1f} {unit}" if duration_s else "at once"
    return f"{format_count(simulation.instances, 'instance')} {duration_text}: {simulation.workload}."


def format_verdict(simulation: Simulation) -> list[str]:
    """Return the best config, and then each config's first refusal and its changes to the fleet's config."""
    runs, current = simulation.runs, simulation.runs[0]
    best = min(runs, key=_rank_run)
    is_tied = all(_rank_run(run) == _rank_run(best) for run in runs)
    others = [run for run in runs if run is not best]
    baseline = min(others, key=_rank_run, default=current) if best is current else current
    if is_tied:
        verdict = f"Every config {_format_outcome(best)}."
    else:
        verdict = (
            f"Best config: {best.config}. It {_format_outcome(best)}; "
            f"{baseline.config} {_format_outcome(baseline)}."
        )
    lines = [verdict]
    for run in runs:
        refusal = _format_first_refusal(run, simulation)
        changes = "the fleet's config" if run is current else "; ".join(run.changes) or "no change"
        lines.append(f"{run.config}: {f'first refusal {refusal}' if refusal else 'no refusal'} ({changes}).")
    return lines


def _rank_run(run: SimulationRun) -> tuple[int, float]:
    return run.refused, math.inf if run.hosts_needed is None else run.hosts_needed


def _format_outcome(run: SimulationRun) -> str:
    refusals = f"refuses {format_count(run.refused, 'instance')}" if run.refused else "refuses nothing"
    if run.hosts_needed is None:
        return f"{refusals} and needs over {MAX_ADDED_HOSTS:,} more hosts"
    return f"{refusals} and needs {format_count(run.hosts_needed, 'host')}"


def _format_first_refusal(run: SimulationRun, simulation: Simulation) -> str | None:
    if run.first_refusal_at is None:
        return None
    if not simulation.span_s:
        return f"at request {run.first_refusal_at:,.0f}"
    unit = select_time_unit(run.first_refusal_at)
    return f"after {run.first_refusal_at / TIME_UNITS[unit]:,.1f} {unit}"


def build_summary_table(simulation: Simulation) -> Table:
    runs = simulation.runs
    table: Table = (["CONFIG", *(run.config for run in runs)], [])
    table[1].append(["placed", *(run.placed for run in runs)])
    table[1].append(["refused", *(run.refused for run in runs)])
    if any(run.preempted for run in runs):
        table[1].append(["preempted", *(run.preempted for run in runs)])
    table[1].append(
        [f"hosts needed (the fleet has {simulation.hosts:,})", *(run.hosts_needed for run in runs)]
    )
    table[1].append(["mean hosts in use", *(run.mean_hosts_in_use for run in runs)])
    for metric, means in (
        ("in use", [run.mean_used for run in runs]),
        ("stranded", [run.mean_stranded for run in runs]),
    ):
        for name in dict.fromkeys(name for mean in means for name in mean):
            table[1].append(
                [
                    f"mean % of {name} {metric}",
                    *(100 * mean[name] if name in mean else None for mean in means),
                ]
            )
    return table


def build_rejection_table(simulation: Simulation) -> Table:
    """Return the most frequently refused sizes of each config."""
    return ["CONFIG", "SIZE", "REFUSED", "LAST REASON"], [
        [run.config, rejection.size, rejection.instances, rejection.last]
        for run in simulation.runs
        for rejection in run.refusals[:_MAX_DISPLAYED_SIZES]
    ]


def show_simulation(simulation: Simulation) -> None:
    verdict, *details = format_verdict(simulation)
    print_line(verdict, bold=True)
    for line in (*details, "", format_headline(simulation), *simulation.notes, ""):
        print_line(line)
    print_table(*build_summary_table(simulation))
    if any(run.refused for run in simulation.runs):
        print_line()
        print_table(*build_rejection_table(simulation))
