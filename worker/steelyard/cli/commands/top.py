"""`steelyard top`."""

import asyncio
import os
import sys
import termios
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, NoReturn

import typer
from rich.console import Console
from rich.live import Live

from steelyard.cli.options import AmqpUrlOption, FleetOption, run_with_client
from steelyard.cli.views.top import render_dashboard
from steelyard.client.base import Client
from steelyard.messages.errors import Unavailable
from steelyard.monitoring.fleet_poller import FleetPoller, FleetSummary

app = typer.Typer()

REFRESH_TIMEOUT_S = 5


@app.command("top")
def monitor_fleet(
    interval: Annotated[int, typer.Option(min=1, metavar="SECONDS", help="Time between refreshes.")] = 2,
    fleet: FleetOption = None,
    amqp_url: AmqpUrlOption = None,
) -> None:
    """Monitor the fleet: utilization, the hosts that need attention, and the latest decisions.

    Press q to quit. Without a terminal it prints one screen.

    Examples:
      steelyard top
      steelyard top --interval 10
    """
    console = Console()

    async def show_dashboard(client: Client) -> None:
        poller = FleetPoller(client)
        summary = await poller.poll_summary()
        if not (sys.stdout.isatty() and sys.stdin.isatty()):
            return console.print(render_dashboard(summary, *console.size))
        refresh_task = asyncio.create_task(_run_refresh_loop(poller, summary, console, interval))
        with _on_quit_key(refresh_task.cancel), suppress(asyncio.CancelledError):
            await refresh_task

    run_with_client(show_dashboard, fleet, amqp_url)


async def _run_refresh_loop(
    poller: FleetPoller, summary: FleetSummary, console: Console, interval: int
) -> NoReturn:
    error_message = None
    with Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            live.update(render_dashboard(summary, *console.size, error_message), refresh=True)
            await asyncio.sleep(interval)
            try:
                summary, error_message = (
                    await asyncio.wait_for(poller.poll_summary(), REFRESH_TIMEOUT_S),
                    None,
                )
            except (Unavailable, TimeoutError) as error:
                error_message = str(error) or "no worker responds"


@contextmanager
def _on_quit_key(on_quit: Callable[[], object]) -> Iterator[None]:
    stdin_fd, loop = sys.stdin.fileno(), asyncio.get_running_loop()
    saved_attributes = termios.tcgetattr(stdin_fd)

    def read_key() -> None:
        if os.read(stdin_fd, 1) in (b"q", b""):
            on_quit()

    tty.setcbreak(stdin_fd)
    loop.add_reader(stdin_fd, read_key)
    try:
        yield
    finally:
        loop.remove_reader(stdin_fd)
        termios.tcsetattr(stdin_fd, termios.TCSAFLUSH, saved_attributes)
