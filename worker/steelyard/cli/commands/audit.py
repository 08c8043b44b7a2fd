from typing import Annotated

import typer

from steelyard.cli.options import AmqpUrlOption, JsonOption, run_with_client
from steelyard.cli.output import print_json, print_line
from steelyard.cli.views.config import show_audit_entry
from steelyard.client.paging import fetch_newest

app = typer.Typer()


@app.command("audit")
def list_audit(
    user: Annotated[str | None, typer.Option(metavar="NAME", help="Only this broker user's changes.")] = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="Maximum entries to show.")] = 20,
    amqp_url: AmqpUrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """List operators' changes, newest first: the time, the user and the difference.

    Examples:
      steelyard audit
      steelyard audit --user steelyard-operator-ops --limit 100
    """
    result = run_with_client(
        lambda client: fetch_newest(client.list_audit, "entries", limit, user=user), None, amqp_url
    )
    if as_json:
        print_json(result)
    elif result.entries:
        for entry in result.entries:
            show_audit_entry(entry)
    else:
        print_line("No changes found.")
