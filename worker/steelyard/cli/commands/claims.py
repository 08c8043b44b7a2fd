from collections.abc import Callable
from functools import lru_cache
from typing import Annotated

import typer

from steelyard.cli.options import AmqpUrlOption, FleetOption, JsonOption, run_with_client
from steelyard.cli.output import format_amounts, print_json, print_line, print_table
from steelyard.cli.views.placements import (
    format_device_uses,
    format_numa_uses,
    format_pool_uses,
    format_timestamp,
)
from steelyard.client.base import Client
from steelyard.client.paging import iter_pages
from steelyard.messages.admin import ClaimPage, ClaimView

app = typer.Typer()


@app.command("claims")
def list_claims(
    host: Annotated[str | None, typer.Option(metavar="NAME", help="Only those on this host.")] = None,
    project: Annotated[str | None, typer.Option(metavar="NAME", help="Only this project's.")] = None,
    group: Annotated[str | None, typer.Option(metavar="NAME", help="Only this group's members.")] = None,
    unlisted: Annotated[
        bool, typer.Option("--unlisted", help="Only claims that their host has not yet reported.")
    ] = False,
    fleet: FleetOption = None,
    amqp_url: AmqpUrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the allocations of instances.

    The state is `claimed` until the host reports the instance, and then `listed`. A moving instance has
    two rows, `source` and `destination`.

    Examples:
      steelyard claims --host cmp-01
      steelyard claims --project shop --unlisted
    """

    async def fetch_claims[T](client: Client, convert_claim: Callable[[ClaimView], T]) -> list[T]:
        pages = iter_pages(client.list_claims, host=host, project=project, group=group, unlisted=unlisted)
        return [item async for page in pages for item in map(convert_claim, page.claims)]

    if as_json:
        print_json(
            ClaimPage(
                run_with_client(lambda client: fetch_claims(client, lambda claim: claim), fleet, amqp_url)
            )
        )
    elif rows := run_with_client(lambda client: fetch_claims(client, _build_claim_row), fleet, amqp_url):
        headers = (
            "INSTANCE",
            "HOST",
            "STATE",
            "CLAIMED",
            "PROJECT",
            "GROUP",
            "RESOURCES",
            "POOLS",
            "CARDS",
            "NUMA",
            "RESERVATION",
            "PRIORITY",
            "PREEMPTED BY",
        )
        print_table(headers, rows, hide_empty=True)
    else:
        print_line("No claims found.")


@lru_cache(maxsize=1_024)
def _format_resources(items: tuple[tuple[str, int], ...]) -> str:
    return format_amounts(dict(items))


def _build_claim_row(claim: ClaimView) -> tuple[object, ...]:
    return (
        claim.instance,
        claim.host,
        claim.state,
        format_timestamp(claim.claimed_at),
        claim.project,
        claim.group,
        _format_resources(tuple(claim.resources.items())),
        format_pool_uses(claim.pools) if claim.pools else None,
        format_device_uses(claim.devices) if claim.devices else None,
        format_numa_uses(claim.numa) if claim.numa else None,
        claim.reservation,
        claim.priority,
        ", ".join(claim.preempted_by),
    )
