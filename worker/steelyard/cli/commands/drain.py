from typing import Annotated

import typer
from typer import Argument, Option

from steelyard.cli.errors import EXIT_CODES
from steelyard.cli.options import AmqpUrlOption, FleetOption, JsonOption
from steelyard.cli.output import format_amounts, format_count, print_json, print_line
from steelyard.cli.planning_options import (
    AllowColdOption,
    MoveFlags,
    load_snapshot,
    show_progress,
    with_move_flags,
)
from steelyard.cli.views import plans
from steelyard.formats.text import format_name_list
from steelyard.planning.drain import DrainPlan, UnmovableInstance, plan_drain, select_hosts

app = typer.Typer()


@app.command("drain")
@with_move_flags
def show_drain_plan(
    flags: MoveFlags,
    hosts: Annotated[list[str] | None, Argument(help="The hosts to empty, as names or globs.")] = None,
    rack: Annotated[
        list[str] | None, Option(metavar="NAME", help="Only hosts in this rack; repeatable.")
    ] = None,
    zone: Annotated[
        list[str] | None, Option(metavar="NAME", help="Only hosts in this zone; repeatable.")
    ] = None,
    allow_cold: AllowColdOption = False,
    fleet: FleetOption = None,
    amqp_url: AmqpUrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Plan the evacuation of hosts. It changes nothing, and exits with 3 if an instance cannot move.

    A destination has the source's CPU and no older hypervisor, unless --allow-cold is given.

    Examples:
      steelyard drain cmp-a01 cmp-a02
      steelyard drain --rack r1 --exclude research --json > plan.json
      steelyard drain 'cmp-a*' --any-zone --group-policy anti-affinity --fleet fleet.yaml
    """
    with show_progress("Planning") as on_progress:
        snapshot = load_snapshot(fleet, amqp_url)
        rows = select_hosts(snapshot, hosts or (), rack or (), zone or ())
        plan = plan_drain(snapshot, rows, flags.build_options(snapshot, allow_cold=allow_cold), on_progress)
    (print_json if as_json else _print_plan)(plan)
    if plan.stuck:
        raise typer.Exit(EXIT_CODES["NoValidHost"])


def _print_plan(plan: DrainPlan) -> None:
    plans.show_moves(plan.moves)
    for unmovable in plan.stuck:
        print_line(f"{_format_instance(unmovable)} cannot leave {unmovable.host}: {unmovable.reason}.")
    for host, usage in plan.unlisted.items():
        print_line(f"{host} also has unlisted usage of {format_amounts(usage)}, which is not planned.")
    plans.show_unplaced_blocks(plan.unplaced_blocks, "The drain")
    if plan.excluded:
        print_line(f"Excluded, and staying: {format_name_list(plan.excluded)}.")
    plans.show_inferred_policies(plan.unknown_policies)
    if plan.zone_assumed:
        print_line(plans.ZONE_HINT)
    if plan.cold_move_possible:
        print_line("Hosts with another CPU or an older hypervisor can take cold moves. See --allow-cold.")
    plans.show_assumptions(plan.assumptions)
    hosts, marker = format_name_list(plan.hosts), "*" * bool(plan.assumptions)
    if instance_count := len(plan.moves) + len(plan.stuck):
        cold_count = sum(not move.live for move in plan.moves)
        suffix = f"; {cold_count:,} of the moves cannot be live" if cold_count else ""
        instances = format_count(instance_count, "instance")
        print_line(f"{len(plan.moves):,}{marker} of {instances} can leave {hosts}{suffix}.", bold=True)
    else:
        print_line(f"No {'other ' * bool(plan.excluded)}instance is listed on {hosts}.", bold=True)
    if plan.stuck:
        print_line(plans.describe_outcome(plan.outcome))
    if plan.shortfall:
        print_line(f"Shortfall: {format_amounts(plan.shortfall)}", bold=True)


def _format_instance(unmovable: UnmovableInstance) -> str:
    details = ", ".join(filter(None, (unmovable.name, unmovable.project and f"project {unmovable.project}")))
    return f"{unmovable.instance} ({details})" if details else unmovable.instance
