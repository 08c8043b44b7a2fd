from typing import Annotated

import typer
from typer import Option

from steelyard.cli.errors import EXIT_CODES
from steelyard.cli.options import AmqpUrlOption, FleetOption, JsonOption
from steelyard.cli.output import format_amounts, format_count, print_json, print_line, print_table
from steelyard.cli.planning_options import MoveFlags, load_snapshot, show_progress, with_move_flags
from steelyard.cli.views import plans
from steelyard.messages.placing import Scope
from steelyard.planning.failover import FailoverReport, check_failover

app = typer.Typer()


@app.command("failover")
@with_move_flags
def show_failover_report(
    flags: MoveFlags,
    by: Annotated[Scope, Option(help="What fails at once.")] = "host",
    fleet: FleetOption = None,
    amqp_url: AmqpUrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check the loss of each host, rack or zone in turn. It exits with 3 if one cannot be absorbed.

    Examples:
      steelyard failover
      steelyard failover --by rack --fleet fleet.yaml
      steelyard failover --by zone --any-zone --exclude 'ci-*'
    """
    with show_progress(f"Checking each {by}") as on_progress:
        snapshot = load_snapshot(fleet, amqp_url)
        report = check_failover(snapshot, by, flags.build_options(snapshot), on_progress)
    (print_json if as_json else _print_report)(report)
    if any(loss.outcome != "complete" for loss in report.losses):
        raise typer.Exit(EXIT_CODES["NoValidHost"])


def _print_report(report: FailoverReport) -> None:
    failures = [loss for loss in report.losses if loss.outcome != "complete"]
    if failures:
        rows = [
            (loss.name, loss.instances, len(loss.stuck), loss.outcome, format_amounts(loss.shortfall))
            for loss in failures
        ]
        print_table([f"LOST {report.scope.upper()}", "INSTANCES", "STUCK", "RECOVERY", "SHORTFALL"], rows)
        print_line()
    for outcome in sorted({loss.outcome for loss in failures} - {"impossible"}):
        print_line(f"{outcome}: {plans.describe_outcome(outcome)}")
    for loss in report.losses:
        plans.show_unplaced_blocks(loss.unplaced_blocks, f"The loss of {loss.name}")
    if report.unassigned_hosts:
        print_line(f"Not checked: {format_count(report.unassigned_hosts, 'host')} without a {report.scope}.")
    plans.show_inferred_policies(report.unknown_policies)
    if report.zone_assumed:
        print_line(plans.ZONE_HINT)
    plans.show_assumptions(report.assumptions)
    absorbed_count, marker = len(report.losses) - len(failures), "*" * bool(report.assumptions)
    total = format_count(len(report.losses), report.scope)
    print_line(
        f"The fleet absorbs the loss of {absorbed_count:,}{marker} of {total}, one at a time.", bold=True
    )
