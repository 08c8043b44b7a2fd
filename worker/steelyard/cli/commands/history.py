from typing import Annotated

import typer

from steelyard.cli.options import (
    AmqpUrlOption,
    JsonOption,
    UnsupportedFleetOption,
    reject_file_for_history,
    run_with_client,
)
from steelyard.cli.output import format_amounts, print_json, print_line, print_table
from steelyard.cli.views.placements import format_timestamp
from steelyard.client.paging import fetch_newest
from steelyard.messages.history import Decision, Outcome

app = typer.Typer()


@app.command("history")
def list_history(
    instance: Annotated[str | None, typer.Option(metavar="ID", help="Only this instance's.")] = None,
    host: Annotated[str | None, typer.Option(metavar="NAME", help="Only those for this host.")] = None,
    project: Annotated[str | None, typer.Option(metavar="NAME", help="Only this project's.")] = None,
    outcome: Annotated[Outcome | None, typer.Option(help="Only these.")] = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="Maximum decisions to show.")] = 20,
    fleet: UnsupportedFleetOption = None,
    amqp_url: AmqpUrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """List recent decisions, newest first.

    Examples:
      steelyard history --outcome refused
      steelyard history --host cmp-01 --limit 100
    """
    reject_file_for_history(fleet)
    filters = {"instance": instance, "host": host, "project": project, "outcome": outcome}
    page = run_with_client(
        lambda client: fetch_newest(client.history, "decisions", limit, **filters), None, amqp_url
    )
    if as_json:
        print_json(page)
    elif page.decisions:
        headers = ("TIME", "INSTANCE", "OUTCOME", "HOST", "PROJECT", "RESOURCES", "WHY")
        print_table(headers, map(_build_decision_row, page.decisions), hide_empty=True)
    else:
        print_line("No decisions found.")


def _build_decision_row(decision: Decision) -> tuple[str | None, ...]:
    ask = decision.ask
    return (
        format_timestamp(decision.at),
        decision.instance,
        decision.outcome,
        decision.host,
        ask.project if ask else None,
        format_amounts(ask.resources or {}) if ask else None,
        decision.reason or decision.settled_by,
    )
