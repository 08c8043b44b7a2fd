import os
import sys
from typing import Annotated, Any

import typer

from steelyard.cli.options import AmqpUrlOption, FleetOption, JsonOption, run_with_client, warn_file_unchanged
from steelyard.cli.output import print_json
from steelyard.messages import limits
from steelyard.messages.codec import decode_message
from steelyard.messages.errors import InvalidRequest
from steelyard.messages.methods import METHODS

app = typer.Typer()


@app.command("call", epilog=f"Methods: {', '.join(METHODS)}.")
def call_method(
    method: Annotated[str, typer.Argument(autocompletion=lambda: list(METHODS), help="One of those below.")],
    params: Annotated[
        str, typer.Argument(help="A JSON object, or - to read one from standard input.")
    ] = "{}",
    fleet: FleetOption = None,
    amqp_url: AmqpUrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Call any method, and print its result as JSON.

    Examples:
      steelyard call get_status
      steelyard call capacity '{"resources": {"VCPU": 4}}' --fleet fleet.yaml
      steelyard call report_host - < host.json
    """
    if method not in METHODS:
        raise InvalidRequest(f"there is no method {method!r}; the methods are {', '.join(METHODS)}")
    encoded_params = sys.stdin.buffer.read(limits.MESSAGE_BYTES + 1) if params == "-" else os.fsencode(params)
    if len(encoded_params) > limits.MESSAGE_BYTES:
        raise InvalidRequest(f"the parameters are larger than {limits.MESSAGE_BYTES:,} bytes")
    decoded_params = decode_message(encoded_params, dict[str, Any])
    print_json(run_with_client(lambda client: client.call(method, decoded_params), fleet, amqp_url))
    if METHODS[method].changes_state:
        warn_file_unchanged(fleet)
