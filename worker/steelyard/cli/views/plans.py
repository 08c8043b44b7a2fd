"""Output that the plans of `drain`, `rebalance` and `failover` share."""

from collections.abc import Mapping, Sequence

from steelyard.cli.output import format_amounts, format_count, print_line, print_table
from steelyard.formats.text import format_name_list
from steelyard.planning.evacuation import Outcome
from steelyard.planning.move_planner import Move
from steelyard.planning.packing.solver import is_solver_installed

SOLVER_HINT = "Install the extra steelyard[solver] for an exact search."
ZONE_HINT = "Imported and adopted instances may be pinned to their zone, so they keep it. See --any-zone."


def show_moves(moves: Sequence[Move]) -> None:
    if moves:
        rows = [
            (
                move.instance,
                move.name,
                move.project,
                move.source,
                move.destination,
                move.zone,
                format_amounts(move.resources),
                _format_group(move),
                "; ".join(move.notes),
            )
            for move in moves
        ]
        headers = ["INSTANCE", "NAME", "PROJECT", "FROM", "TO", "ZONE", "RESOURCES", "GROUP", "NOTES"]
        print_table(headers, rows, hide_empty=True)
        print_line()


def show_unplaced_blocks(counts_by_reservation: Mapping[str, int], cause: str) -> None:
    for name, count in counts_by_reservation.items():
        print_line(f"{cause} leaves {format_count(count, 'block')} of reservation {name} without a host.")


def show_assumptions(assumptions: Sequence[str]) -> None:
    for text in assumptions:
        print_line(f"* {text}")


def show_inferred_policies(groups: Sequence[str]) -> None:
    if groups:
        names = format_name_list(groups)
        print_line(
            f"These groups' policies are unknown, so they stay as close or apart as they are: {names}."
        )


def describe_outcome(outcome: Outcome) -> str:
    """Return a sentence that says how certain a failure is."""
    if outcome == "impossible":
        return "No complete plan exists: that is proved."
    if outcome == "timeout":
        return "The search ran out of time, so a complete plan may exist. See --timeout."
    hint = "" if is_solver_installed() else f" {SOLVER_HINT}"
    return f"No complete plan was found, but one may exist.{hint}"


def _format_group(move: Move) -> str | None:
    batch_suffix = f", {move.together:,} in one request" if move.together > 1 else ""
    return move.group and f"{move.group_name or move.group} ({move.policy or 'policy unknown'}{batch_suffix})"
