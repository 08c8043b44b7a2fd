from typing import Annotated

import typer
from msgspec.structs import asdict

from steelyard.cli.options import (
    AmqpUrlOption,
    JsonOption,
    UnsupportedFleetOption,
    reject_file_for_history,
    run_with_client,
)
from steelyard.cli.output import print_json
from steelyard.cli.views.placements import show_decision, show_location
from steelyard.client.base import Client
from steelyard.messages.admin import ClaimView
from steelyard.messages.history import Decision

app = typer.Typer()


@app.command("why")
def show_last_decision(
    instance: Annotated[str, typer.Argument(help="Its id.")],
    fleet: UnsupportedFleetOption = None,
    amqp_url: AmqpUrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the decision behind an instance as recorded, what happened since, and where it is now.

    A placement has the selected host, the runners-up and the deciding weigher; a refusal has its reason.

    Examples:
      steelyard why vm-1
    """
    reject_file_for_history(fleet)

    async def fetch_decision(client: Client) -> tuple[Decision, list[ClaimView]]:
        return await client.why(instance=instance), (await client.list_claims(instance=instance)).claims

    decision, claims = run_with_client(fetch_decision, None, amqp_url)
    if as_json:
        print_json(asdict(decision) | {"claims": claims})
    else:
        show_decision(decision)
        show_location(instance, claims)
