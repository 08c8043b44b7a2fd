from pathlib import Path
from typing import Annotated

import typer

from steelyard.cli.commands.worker import RedisPrefixOption, RedisUrlOption
from steelyard.cli.options import run_awaitable
from steelyard.cli.output import format_count, print_line
lazy from steelyard.store.backup import Backup, create_backup, write_backup
lazy from steelyard.store.connection import open_store

app = typer.Typer()


@app.command("backup")
def save_backup(
    file: Annotated[Path, typer.Argument(help="The output file, which is replaced atomically.")],
    redis_url: RedisUrlOption = None,
    redis_prefix: RedisPrefixOption = "steelyard",
) -> None:
    """Save a consistent snapshot of the config, hosts and claims, without pausing placement.

    Examples:
      steelyard backup fleet.backup
    """

    async def fetch_backup() -> Backup:
        async with open_store(redis_url, redis_prefix) as store:
            return await create_backup(store)

    snapshot = run_awaitable(fetch_backup())
    write_backup(snapshot, file)
    print_line(f"Saved fleet {snapshot.fleet_id}, of {format_count(snapshot.host_count, 'host')}, to {file}.")
