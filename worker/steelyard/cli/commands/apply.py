from collections import Counter
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from steelyard.cli.options import AmqpUrlOption, JsonOption, UnsupportedFleetOption, run_with_client
from steelyard.cli.output import format_count, print_json, print_line
from steelyard.cli.planning_options import show_progress
from steelyard.formats.fleet_file import convert_with_hints, read_document
from steelyard.formats.text import prefix_errors
from steelyard.messages.errors import InvalidRequest
from steelyard.planning.apply import DEFAULT_TIMEOUT_S, FAILURE_STATUSES, ApplyOptions, MoveResult, apply_plan
from steelyard.planning.migration_command import CommandTemplate
from steelyard.planning.move_planner import Move

app = typer.Typer()


@app.command("apply")
def run_plan(
    plan: Annotated[Path, Argument(help="The output of `drain --json` or `rebalance --json`.")],
    command: Annotated[
        str,
        Option(
            metavar="TEMPLATE", help="Migrates {instance} from {source} to {destination}, and waits for it."
        ),
    ],
    cold_command: Annotated[
        str | None, Option(metavar="TEMPLATE", help="The same for the moves that cannot be live.")
    ] = None,
    concurrency: Annotated[int, Option(metavar="N", min=1, max=256, help="Migrations at a time.")] = 1,
    timeout: Annotated[
        float,
        Option(metavar="SECONDS", min=0.1, help="Kill a command after this long, and keep both claims."),
    ] = DEFAULT_TIMEOUT_S,
    keep_going: Annotated[bool, Option("--keep-going", help="Continue after a move fails.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the commands, and change nothing.")] = False,
    fleet: UnsupportedFleetOption = None,
    amqp_url: AmqpUrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Carry out a plan: claim each move, run the migration command, and finish or abandon the move.

    The command runs without a shell. Run the same plan again to resume. It exits with 1 if a move fails, or
    its outcome is unknown.

    Examples:
      steelyard apply plan.json --command 'migrate-vm {instance} {destination}' --dry-run
      steelyard apply plan.json --command 'migrate-vm {instance} {destination}' --concurrency 4
    """
    if fleet is not None:
        raise InvalidRequest("a plan can only be applied to a live fleet, not to --fleet")
    moves, results = _read_moves(plan), list[MoveResult]()
    options = ApplyOptions(
        CommandTemplate(command, "--command"),
        CommandTemplate(cold_command, "--cold-command") if cold_command else None,
        concurrency,
        keep_going,
        dry_run,
        timeout,
    )
    with show_progress("Migrating") as on_progress:

        def record_result(result: MoveResult) -> None:
            results.append(result)
            on_progress(len(results), len(moves))
            if not as_json and (result.status != "skipped" or result.detail):
                detail = f": {result.detail}" if result.detail else ""
                print_line(
                    f"{result.status:8}{result.instance} from {result.source} to {result.destination}{detail}"
                )

        on_progress(0, len(moves))
        run_with_client(lambda client: apply_plan(client, moves, options, record_result), None, amqp_url)
    counts = Counter(result.status for result in results)
    if as_json:
        print_json({"moves": results})
    else:
        summary = ", ".join(f"{count:,} {status}" for status, count in counts.items())
        print_line(f"{format_count(len(moves), 'move')}: {summary or 'nothing to do'}.", bold=True)
    if any(counts[status] for status in FAILURE_STATUSES):
        raise typer.Exit(1)


def _read_moves(path: Path) -> list[Move]:
    document = read_document(path)
    with prefix_errors(path):
        if not isinstance(document, dict) or "moves" not in document:
            raise InvalidRequest("expected the output of `drain --json` or `rebalance --json`")
        moves = convert_with_hints(document["moves"], list[Move])
        if duplicates := [
            name for name, count in Counter(move.instance for move in moves).items() if count > 1
        ]:
            raise InvalidRequest(f"instance {duplicates[0]!r} is moved twice")
        return moves
