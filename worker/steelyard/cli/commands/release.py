from typing import Annotated

import typer

from steelyard.cli.options import AmqpUrlOption, FleetOption, JsonOption, run_with_client, warn_file_unchanged
from steelyard.cli.output import print_json
from steelyard.cli.views.outcomes import show_outcome

app = typer.Typer()


@app.command("release")
def release_instances(
    instances: Annotated[list[str], typer.Argument(help="Instance ids; unknown ids are ignored.")],
    fleet: FleetOption = None,
    amqp_url: AmqpUrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Release the resources of instances. An instance that its host reports again is counted again.

    Examples:
      steelyard release vm-1 vm-2
    """
    result = run_with_client(
        lambda client: client.release(instances=tuple(instances), list_unchanged=not as_json), fleet, amqp_url
    )
    if as_json:
        print_json(result)
    elif fleet is None:
        show_outcome(instances, result, "Released", "nothing is held for")
    warn_file_unchanged(fleet)
