"""`steelyard import`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from steelyard.cli.output import format_count, print_stderr
from steelyard.formats.fleet_file import dump_fleet_json, dump_yaml
from steelyard.importers.exports import ImportOptions
from steelyard.importers.merge import import_fleet
from steelyard.messages.errors import InvalidRequest

app = typer.Typer()

# A larger fleet is printed as JSON, which loads many times faster.
MAX_YAML_ITEMS = 5_000

_RatioOption = Annotated[
    float | None,
    typer.Option(metavar="RATIO", min=0.01, max=100, help="For hosts whose export has no ratio."),
]


@app.command("import")
def import_files(
    files: Annotated[
        list[Path] | None, typer.Argument(metavar="FILE...", help="Exports, or directories of them.")
    ] = None,
    os_cloud: Annotated[
        str | None, typer.Option(metavar="NAME", help="Also read this cloud of clouds.yaml, read-only.")
    ] = None,
    shared_disk: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="The disks of these hosts are one pool. Repeat for more pools."),
    ] = None,
    local_disks: Annotated[bool, typer.Option("--local-disks", help="Each host's disk is its own.")] = False,
    ignore_numa: Annotated[
        bool, typer.Option("--ignore-numa", help="Import flavors and hosts without NUMA topologies.")
    ] = False,
    cpu_allocation_ratio: _RatioOption = None,
    ram_allocation_ratio: _RatioOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, as for any large fleet.")] = False,
) -> None:
    """Convert OpenStack, Kubernetes, VMware, Proxmox or spreadsheet exports to a fleet file.

    Each file's format is detected from its content: OpenStack's lists or REST responses, nova.conf,
    Kubernetes nodes and pods, RVTools, Proxmox's /cluster/resources, or a CSV or .xlsx file of hosts.
    Assumptions and omissions are printed to standard error.

    Examples:
      steelyard import --os-cloud prod /etc/nova/nova.conf > fleet.yaml
      steelyard import exports/ --shared-disk 'cmp-*' > fleet.yaml
      steelyard import hosts.xlsx > fleet.yaml
    """
    if not files and os_cloud is None:
        raise InvalidRequest("give at least one file, or --os-cloud")
    if os_cloud is not None and not find_spec("openstack"):
        raise InvalidRequest("--os-cloud needs the extra steelyard[openstack]: pip install openstacksdk")
    if shared_disk and local_disks:
        raise InvalidRequest(
            "give --shared-disk or --local-disks, not both; hosts outside the globs are local"
        )
    ratios = {"VCPU": cpu_allocation_ratio, "MEMORY_MB": ram_allocation_ratio}
    options = ImportOptions(
        {resource: ratio for resource, ratio in ratios.items() if ratio},
        shared_disk or (),
        local_disks,
        ignore_numa,
    )
    fleet, notes = import_fleet(files or (), options, os_cloud)
    instance_count = sum(len(host.instances or ()) for host in fleet.hosts)
    as_json = as_json or len(fleet.hosts) + instance_count > MAX_YAML_ITEMS
    text = dump_fleet_json(fleet) if as_json else dump_yaml(fleet)
    typer.echo(text.encode(), nl=False)
    for line in notes:
        print_stderr(line)
    host_summary, flavor_summary = (
        format_count(len(fleet.hosts), "host"),
        format_count(len(fleet.config.get("flavors", ())), "flavor"),
    )
    print_stderr(f"Imported {host_summary}, {format_count(instance_count, 'instance')} and {flavor_summary}.")
