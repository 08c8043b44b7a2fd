from typing import Annotated

import typer
from typer import Option

from steelyard.cli.options import AmqpUrlOption, FleetOption, JsonOption
from steelyard.cli.output import format_count, print_json, print_line, print_table
from steelyard.cli.planning_options import (
    AllowColdOption,
    MoveFlags,
    load_snapshot,
    show_progress,
    with_move_flags,
)
from steelyard.cli.views import plans
from steelyard.formats.text import format_name_list
from steelyard.messages.errors import InvalidRequest
from steelyard.planning.packing.solver import is_solver_installed
from steelyard.planning.rebalance import BalanceMetrics, Goal, RebalanceOptions, RebalancePlan, plan_rebalance

app = typer.Typer()

_SKIP_HINTS = {
    "task state": "--include-busy",
    "passthrough devices": "--allow-cold",
    "pinned CPUs": "--allow-cold",
}


@app.command("rebalance")
@with_move_flags
def show_rebalance_plan(
    flags: MoveFlags,
    goal: Annotated[Goal, Option(help="Balance the load, or empty hosts.")] = "even",
    moves: Annotated[int, Option(metavar="N", min=1, max=10_000, help="The maximum number of moves.")] = 10,
    by: Annotated[
        str | None,
        Option(metavar="CLASS", help="The class to balance; if unset, CPU, memory, disk and metrics."),
    ] = None,
    max_utilization: Annotated[
        str, Option(metavar="PERCENT", help="No move fills a host beyond this, in any class.")
    ] = "100",
    allow_cold: AllowColdOption = False,
    include_busy: Annotated[
        bool, Option("--include-busy", help="Also move instances with a task state.")
    ] = False,
    fleet: FleetOption = None,
    amqp_url: AmqpUrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Plan moves that balance the load or empty hosts, and show the gain. It changes nothing.

    Examples:
      steelyard rebalance --by VCPU --keep-zone
      steelyard rebalance --goal empty --moves 50 --max-utilization 85 --fleet fleet.yaml
    """
    options = RebalanceOptions(moves, by, _parse_utilization(max_utilization), include_busy)
    with show_progress("Planning") as on_progress:
        snapshot = load_snapshot(fleet, amqp_url)
        move_options = flags.build_options(snapshot, allow_cold=allow_cold)
        plan = plan_rebalance(snapshot, goal, options, move_options, on_progress)
    (print_json if as_json else _print_plan)(plan)


def _parse_utilization(text: str) -> float:
    """Return the fraction for `85`, `85%` or `0.85`."""
    try:
        value = float(text.removesuffix("%"))
    except ValueError:
        value = 0
    if not 0 < value <= 100:
        raise InvalidRequest(f"--max-utilization: expected a percentage such as 85, got {text!r}")
    return value if value <= 1 and not text.endswith("%") else value / 100


def _print_plan(plan: RebalancePlan) -> None:
    plans.show_moves(plan.moves)
    if plan.moves:
        rows = [(host, 100 * before, 100 * after) for host, (before, after) in plan.loads.items()]
        rows += zip(
            ("fullest host", "emptiest host", "standard deviation"),
            _to_percentages(plan.before),
            _to_percentages(plan.after),
            strict=True,
        )
        rows += [
            (f"fullest host by {name}", 100 * before, 100 * after)
            for name, (before, after) in plan.peaks.items()
            if name != plan.resource and before != after
        ]
        print_table([f"{plan.resource} IN USE, %", "BEFORE", "AFTER"], rows)
        print_line()
    for violation in plan.violations:
        status = "The plan repairs it" if violation.repaired else "The plan does not repair it"
        hosts = format_name_list(violation.hosts)
        print_line(f"Group {violation.group} violates its {violation.policy} rule on {hosts}. {status}.")
    if plan.over_limit:
        print_line(f"Still above --max-utilization: {format_name_list(plan.over_limit)}.")
    for reason, count in plan.skipped.items():
        hint = f" See {_SKIP_HINTS[reason]}." if reason in _SKIP_HINTS else ""
        print_line(f"Skipped {format_count(count, 'instance')}: {reason}.{hint}")
    if plan.unknown_policies:
        groups = format_name_list(plan.unknown_policies)
        print_line(
            f"These groups' policies are unknown, so their members stay: {groups}. Give --group-policy."
        )
    plans.show_assumptions(plan.assumptions)
    print_line(_format_improvement(plan) + "*" * bool(plan.assumptions), bold=True)
    if plan.cut_short:
        print_line(
            "The search stopped at its limit of moves or of failed attempts; there may be more to gain."
        )
    if plan.goal == "empty" and not is_solver_installed():
        print_line(plans.SOLVER_HINT)


def _to_percentages(balance: BalanceMetrics) -> list[float]:
    return [100 * fraction for fraction in (balance.fullest, balance.emptiest, balance.spread)]


def _format_improvement(plan: RebalancePlan) -> str:
    before, after, moves = plan.before, plan.after, format_count(len(plan.moves), "move")
    utilization_summary = f"hosts use {after.emptiest:.0%} to {after.fullest:.0%} of their {plan.resource}"
    if plan.goal == "even" and plan.moves:
        return f"After {moves}, {utilization_summary}."
    if plan.goal == "even":
        return f"No move was found that helps: {utilization_summary}."
    if plan.moves:
        in_use = f"{after.hosts_in_use:,} of {format_count(before.hosts_in_use, 'host')} stay in use"
        return f"After {moves}, {in_use}. Emptied: {format_name_list(plan.emptied)}."
    return "No host was found that can be emptied."
