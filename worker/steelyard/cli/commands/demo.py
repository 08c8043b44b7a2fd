import asyncio
from typing import Annotated

import typer

import steelyard
from steelyard.cli.options import AmqpUrlOption, run_with_client
from steelyard.cli.output import print_line, print_table
from steelyard.cli.views.placements import show_explanation, show_selections
from steelyard.client.base import Client
from steelyard.demo.scenario import (
    FIRST_LIVE_HOST_INDEX,
    DemoOutput,
    DemoScenario,
    Heading,
    Table,
    generate_demo_hosts,
    register_temporary_hosts,
    require_simulated_fleet,
)
from steelyard.messages.fleet_file import FleetFile
from steelyard.messages.placing import Explanation, Selections

app = typer.Typer()


@app.command("demo")
def run_demo(
    live: Annotated[bool, typer.Option("--live", help="Go through the live fleet's workers.")] = False,
    amqp_url: AmqpUrlOption = None,
) -> None:
    """Place a workload on a synthetic fleet, and show a ranking, a failed build and a rejection.

    With --live it adds hosts of its own, places only on them, and removes them afterwards. It requires a
    fleet of only synthetic hosts, such as `make up` or `steelyard agent --simulate` creates.

    Examples:
      steelyard demo
      steelyard demo --live
    """
    if live:
        run_with_client(_run_on_live_fleet, None, amqp_url)
    else:
        asyncio.run(_run_in_memory())


async def _run_in_memory() -> None:
    hosts = generate_demo_hosts()
    print_line("This runs the real scheduler in memory, with no servers.")
    async with steelyard.embedded(FleetFile(), seed=0) as client, register_temporary_hosts(client, hosts):
        await DemoScenario(client, hosts, _show_output, force_demo_hosts=False).run_steps()
    print_line()
    print_line("To analyze your own fleet, start with `steelyard import --help`.")


async def _run_on_live_fleet(client: Client) -> None:
    hosts = generate_demo_hosts(FIRST_LIVE_HOST_INDEX)
    await require_simulated_fleet(client)
    print_line("This runs through the live fleet's broker and workers, on hosts of its own.")
    async with register_temporary_hosts(client, hosts):
        await DemoScenario(client, hosts, _show_output, force_demo_hosts=True).run_steps()
    print_line()
    print_line(
        "The demo's hosts and instances are removed. Its decisions remain: try `steelyard why demo-new`."
    )


def _show_output(output: DemoOutput) -> None:
    print_line()
    match output:
        case Heading(text):
            print_line(text, bold=True, color="cyan")
        case Table(headers, rows):
            print_table(headers, rows)
        case Explanation():
            show_explanation(output)
        case Selections():
            show_selections(output)
        case str():
            print_line(output)
