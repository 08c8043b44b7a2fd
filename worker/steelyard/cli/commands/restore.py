import asyncio
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from steelyard.cli.commands.worker import RedisPrefixOption, RedisUrlOption
from steelyard.cli.output import format_count, print_line
lazy from steelyard.store.backup import read_backup, restore_backup
lazy from steelyard.store.connection import open_store

app = typer.Typer()


@app.command("restore")
def restore_fleet(
    file: Annotated[Path, typer.Argument(help="From `steelyard backup`.")],
    force: Annotated[bool, typer.Option("--force", help="Replace a fleet that is in the store.")] = False,
    redis_url: RedisUrlOption = None,
    redis_prefix: RedisPrefixOption = "steelyard",
) -> None:
    """Load a backup into a store that is empty or was lost. Workers may keep running.

    Examples:
      steelyard restore fleet.backup
    """

    backup = read_backup(file)

    async def write_to_store() -> None:
        async with open_store(redis_url, redis_prefix) as store:
            await restore_backup(store, backup, force=force)

    asyncio.run(write_to_store())
    backup_time = f"{datetime.fromtimestamp(backup.taken_at, UTC):%Y-%m-%d %H:%M:%S} UTC"
    print_line(
        f"Restored fleet {backup.fleet_id}, of {format_count(backup.host_count, 'host')}, as it was at "
        f"{backup_time}."
    )
    print_line("Each host is down until its agent next reports.")
