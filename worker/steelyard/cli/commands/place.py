from typing import Annotated

import typer

from steelyard.cli.options import AmqpUrlOption, FleetOption, JsonOption, run_with_client, warn_file_unchanged
from steelyard.cli.output import print_json, print_stderr
from steelyard.cli.parsers import parse_duration
from steelyard.cli.request_options import (
    CrossCellOption,
    MoveOption,
    RequestFlags,
    SameHostOption,
    with_request_flags,
)
from steelyard.cli.views.placements import show_selections
from steelyard.client.base import Client
from steelyard.messages.placing import Selections

app = typer.Typer()


@app.command("place")
@with_request_flags
def place_instances(
    instances: Annotated[list[str], typer.Argument(help="Caller-chosen ids; each gets the same size.")],
    request: RequestFlags,
    move: MoveOption = False,
    allow_same_host: SameHostOption = False,
    allow_cross_cell: CrossCellOption = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Select hosts without claiming.")] = False,
    wait: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Wait up to this long for capacity, such as 10s.")
    ] = None,
    fleet: FleetOption = None,
    amqp_url: AmqpUrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Choose and claim a host for each instance: for all of them, or for none.

    Examples:
      steelyard place vm-1 --vcpu 4 --ram 8G --disk 80
      steelyard place db-1 db-2 --flavor m1.large --group db --group-policy anti-affinity
      steelyard place job-1 --vcpu 8 --ram 32G --gpu-memory 20G --gpu-model A100
      steelyard place vm-1 --move
    """

    wait_s = parse_duration(wait, "--wait") or 0

    async def select_destinations(client: Client) -> Selections:
        return await client.select_destinations(
            instances=tuple(instances),
            move=move,
            allow_same_host=allow_same_host,
            allow_cross_cell=allow_cross_cell,
            dry_run=dry_run,
            wait_s=wait_s,
            **await request.resolve_params(client, move=move),
        )

    result = run_with_client(select_destinations, fleet, amqp_url, wait_s)
    (print_json if as_json else show_selections)(result)
    if not dry_run and any(selection.preempted for selection in result.selections):
        print_stderr("Stop and release the preempted instances before you start the new ones.")
    if dry_run:
        print_stderr("Nothing was claimed: this was a dry run.")
    elif move and fleet is None:
        print_stderr("Both hosts hold a moving instance until `steelyard finish-move`.")
    else:
        warn_file_unchanged(fleet)
