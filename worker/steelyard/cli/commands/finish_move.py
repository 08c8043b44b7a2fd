from typing import Annotated, Literal

import typer

from steelyard.cli.options import AmqpUrlOption, JsonOption, run_with_client
from steelyard.cli.output import print_json
from steelyard.cli.views.outcomes import show_outcome

app = typer.Typer()


@app.command("finish-move")
def finish_move(
    instances: Annotated[list[str], typer.Argument(help="Instances that were placed with --move.")],
    keep: Annotated[Literal["source", "destination"], typer.Option(help="The host that each stays on.")],
    amqp_url: AmqpUrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """End moves, and free the other hosts. An instance that is not moving is left unchanged.

    Examples:
      steelyard finish-move vm-1 --keep destination
    """
    result = run_with_client(
        lambda client: client.finish_move(instances=tuple(instances), keep=keep, list_unchanged=not as_json),
        None,
        amqp_url,
    )
    if as_json:
        print_json(result)
    else:
        show_outcome(instances, result, f"Kept the {keep} of", "no move is in progress for")
