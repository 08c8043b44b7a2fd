from typing import Annotated

import typer

from steelyard.cli.options import AmqpUrlOption, FleetOption, JsonOption, run_with_client
from steelyard.cli.output import print_json
from steelyard.cli.request_options import (
    CrossCellOption,
    MoveOption,
    RequestFlags,
    SameHostOption,
    with_request_flags,
)
from steelyard.cli.views.placements import show_explanation
from steelyard.client.base import Client
from steelyard.messages.errors import InvalidRequest
from steelyard.messages.placing import Explanation

app = typer.Typer()


@app.command("explain")
@with_request_flags
def explain_request(
    instances: Annotated[
        list[str] | None, typer.Argument(help="Ids, as for place. Only --move needs one.")
    ] = None,
    *,
    request: RequestFlags,
    move: MoveOption = False,
    allow_same_host: SameHostOption = False,
    allow_cross_cell: CrossCellOption = False,
    limit: Annotated[int, typer.Option(metavar="N", help="Maximum hosts to show.")] = 10,
    fleet: FleetOption = None,
    amqp_url: AmqpUrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Rank the hosts for a request, with each weigher's score, and list why other hosts were rejected.

    Nothing is claimed.

    Examples:
      steelyard explain --vcpu 4 --ram 8G --project shop
      steelyard explain --vcpu 2 --gpu-memory 50% --fleet fleet.yaml
      steelyard explain vm-1 --move
    """
    if move and not instances:
        raise InvalidRequest("--move needs the id of an instance")

    async def rank_hosts(client: Client) -> Explanation:
        return await client.explain(
            instances=tuple(instances or ["(new instance)"]),
            move=move,
            allow_same_host=allow_same_host,
            allow_cross_cell=allow_cross_cell,
            limit=limit,
            **await request.resolve_params(client, move=move),
        )

    (print_json if as_json else show_explanation)(run_with_client(rank_hosts, fleet, amqp_url))
