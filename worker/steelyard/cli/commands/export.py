from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from steelyard.cli.options import AmqpUrlOption, FleetOption
from steelyard.cli.output import format_count, print_stderr
from steelyard.cli.planning_options import load_snapshot
from steelyard.formats.fleet_file import dump_fleet_json, dump_yaml
from steelyard.planning.export import build_fleet_file
from steelyard.util.files import replace_file

app = typer.Typer()


@app.command("export")
def export_fleet(
    file: Annotated[
        Path | None, Argument(help="The file to write, as JSON if it ends in .json; else standard output.")
    ] = None,
    fleet: FleetOption = None,
    amqp_url: AmqpUrlOption = None,
    as_json: Annotated[bool, Option("--json", help="Write JSON, which loads faster than YAML.")] = False,
) -> None:
    """Save the live fleet as a fleet file, for planning offline.

    Examples:
      steelyard export > fleet.yaml
      steelyard export fleet.json
    """
    fleet_file = build_fleet_file(load_snapshot(fleet, amqp_url))
    is_json = as_json or (file is not None and file.suffix.lower() == ".json")
    text = dump_fleet_json(fleet_file) if is_json else dump_yaml(fleet_file)
    if file is None:
        typer.echo(text, nl=False)
    else:
        replace_file(file, text.encode())
        print_stderr(f"Wrote {format_count(len(fleet_file.hosts), 'host')} to {file}.")
