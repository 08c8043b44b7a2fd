"""Options shared by commands, and the client that they select."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import steelyard
from steelyard.cli.errors import JSON_OUTPUT_KEY
from steelyard.cli.output import print_stderr
from steelyard.messages.codec import convert_value
from steelyard.messages.config import Config
from steelyard.messages.errors import InvalidRequest
lazy from steelyard.client.base import Client
lazy from steelyard.formats.fleet_file import read_fleet

_TIMEOUT_S = 30.0


def _record_json_flag(ctx: typer.Context, as_json: bool) -> bool:
    ctx.meta[JSON_OUTPUT_KEY] = as_json
    return as_json


FleetOption = Annotated[
    Path | None, typer.Option("--fleet", metavar="FILE", help="Work on this fleet file, with no servers.")
]
# Accepted only so that a command for live fleets can explain why it rejects a file.
UnsupportedFleetOption = Annotated[Path | None, typer.Option("--fleet", hidden=True)]
AmqpUrlOption = Annotated[
    str | None,
    typer.Option("--amqp-url", envvar="STEELYARD_AMQP_URL", metavar="URL", help="The live fleet's broker."),
]
JsonOption = Annotated[
    bool, typer.Option("--json", callback=_record_json_flag, help="Print the result, or the error, as JSON.")
]


@asynccontextmanager
async def open_client(fleet: Path | None, amqp_url: str | None, wait_s: float = 0) -> AsyncIterator[Client]:
    """Yield an embedded client for the file `fleet` if set, else a live client for `amqp_url`.

    Its messages live long enough for a call to wait `wait_s` for capacity.
    """
    if fleet is not None:
        # Seeded, so that the same file and request give the same result.
        async with steelyard.embedded(read_fleet(fleet), seed=0) as client:
            yield client
    elif amqp_url:
        async with steelyard.connect(amqp_url, timeout=_TIMEOUT_S + 2 * wait_s) as client:
            yield client
    else:
        raise InvalidRequest(
            "no fleet specified: set STEELYARD_AMQP_URL or pass --amqp-url; most commands take --fleet FILE"
        )


def run_with_client[T](
    operation: Callable[[Client], Awaitable[T]], fleet: Path | None, amqp_url: str | None, wait_s: float = 0
) -> T:
    """Open a client, and return the result of `operation` on it."""

    async def run_session() -> T:
        async with open_client(fleet, amqp_url, wait_s) as client:
            return await operation(client)

    return run_awaitable(run_session())


def run_awaitable[T](awaitable: Awaitable[T]) -> T:
    """Run `awaitable` and return its result. asyncio.run would repr it, which takes seconds for a fleet."""
    results: list[T] = []

    async def store_result() -> None:
        results.append(await awaitable)

    asyncio.run(store_result())
    return results[0]


async def fetch_config(client: Client) -> Config:
    return convert_value((await client.get_config()).config, Config)


def warn_file_unchanged(fleet: Path | None) -> None:
    """Warn that a state-changing call did not modify the file `fleet`, if it is set."""
    if fleet is not None:
        print_stderr(f"Nothing was kept: {fleet} is unchanged.")


def reject_file_for_history(fleet: Path | None) -> None:
    if fleet is not None:
        raise InvalidRequest("a fleet file holds no past decisions; `steelyard explain` ranks its hosts now")


class DefaultListGroup(TyperGroup):
    """A group that runs its `list` command unless another is named first."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        has_subcommand = args and (not args[0].startswith("-") or args[0] in ctx.help_option_names)
        is_completing_subcommand = ctx.resilient_parsing and not args
        return super().parse_args(
            ctx, args if has_subcommand or is_completing_subcommand else ["list", *args]
        )
