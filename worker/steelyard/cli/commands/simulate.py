from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from steelyard.cli.commands.config import read_config_file
from steelyard.cli.options import AmqpUrlOption, FleetOption, JsonOption, run_with_client
from steelyard.cli.output import print_json, print_stderr
from steelyard.cli.planning_options import load_snapshot, show_progress
from steelyard.cli.views.simulation import show_simulation
from steelyard.messages.errors import InvalidRequest
from steelyard.planning.simulation import Simulation, release_all_instances, simulate_workload
from steelyard.planning.simulation.configs import CURRENT_CONFIG_NAME, build_default_configs
from steelyard.planning.workloads.files import read_workload
from steelyard.planning.workloads.generated import generate_workload
from steelyard.planning.workloads.history import fetch_history, from_history
from steelyard.planning.workloads.model import MAX_ARRIVALS

app = typer.Typer()


@app.command("simulate")
def run_simulation(
    file: Annotated[
        Path | None, Argument(help="A workload as CSV, YAML or JSON; else one is generated.")
    ] = None,
    history: Annotated[bool, Option("--history", help="Replay the live fleet's history.")] = False,
    config: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Changes to the config, to compare; may be repeated.")
    ] = None,
    report: Annotated[
        Path | None, Option(metavar="FILE", help="Also write an HTML report with plots.")
    ] = None,
    empty: Annotated[
        bool, Option("--empty", help="Start without the instances that the hosts have.")
    ] = False,
    arrivals: Annotated[
        int | None, Option(metavar="N", min=1, max=MAX_ARRIVALS, help="Generator: how many instances.")
    ] = None,
    load: Annotated[
        int | None,
        Option(metavar="PERCENT", min=1, max=1_000, help="Generator: of the free capacity; 100 if unset."),
    ] = None,
    project: Annotated[str | None, Option(metavar="NAME", help="Generator: the requesting project.")] = None,
    seed: Annotated[int, Option(metavar="N", help="Seeds the generator and the tie-breaking.")] = 0,
    fleet: FleetOption = None,
    amqp_url: AmqpUrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Replay a workload on a copy of the fleet, under its config and others. It changes nothing.

    With no --config it compares spreading, packing and defrag.

    Examples:
      steelyard simulate --fleet fleet.yaml --report report.html
      steelyard simulate workload.csv --config pack.yaml --config nova.yaml
      steelyard simulate --history --config pack.yaml
    """
    if history and (file or fleet):
        raise InvalidRequest(
            "--history replays a live fleet: it goes with neither --fleet nor a workload file"
        )
    if (history or file) and (arrivals or load or project):
        raise InvalidRequest("--arrivals, --load and --project are for the generator alone")
    configs, render = _read_configs(config or ()), _load_renderer(report) if report else None
    with show_progress("Simulating") as on_progress:
        snapshot = load_snapshot(fleet, amqp_url)
        workload = (
            from_history(run_with_client(fetch_history, None, amqp_url), snapshot.view) if history else None
        )
        if empty:
            release_all_instances(snapshot)
        if file:
            workload = read_workload(file, {flavor.name: flavor for flavor in snapshot.view.config.flavors})
        workload = workload or generate_workload(
            snapshot.engine, arrivals, (load or 100) / 100, seed, project
        )
        configs = configs or build_default_configs(snapshot.view.config)
        result = simulate_workload(snapshot, workload, configs, seed, on_progress)
    (print_json if as_json else show_simulation)(result)
    if report and render:
        report.write_text(render(result), encoding="utf-8")
        print_stderr(f"Wrote {report}.")


def _read_configs(files: Sequence[Path]) -> dict[str, dict[str, Any]]:
    """Return each config under its file's stem, or its absolute path where stems collide."""
    stems = [CURRENT_CONFIG_NAME, *(file.stem for file in files)]
    return {
        file.stem if stems.count(file.stem) == 1 else str(file.absolute()): read_config_file(file)[0]
        for file in files
    }


def _load_renderer(path: Path) -> Callable[[Simulation], str]:
    """Validate `path` and import the renderer, so that an error precedes the simulation."""
    if path.suffix.lower() not in (".html", ".htm") or not path.parent.is_dir():
        raise InvalidRequest(
            f"--report: expected a name that ends in .html, in a directory that exists, got {path}"
        )
    try:
        from steelyard.cli.views.html_report import render_report
    except ModuleNotFoundError as error:
        raise InvalidRequest(
            f"--report needs the extra steelyard[report]: pip install {error.name}"
        ) from None
    return render_report
