"""`steelyard nova-scheduler`."""

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, override

import typer
from typer.core import TyperCommand

from steelyard.cli.options import JsonOption
from steelyard.cli.output import format_count, print_json, print_line, print_table
from steelyard.messages.errors import InvalidRequest
lazy from steelyard.openstack.config_sources import ConfigPath, load_scheduler_conf

if TYPE_CHECKING:
    from steelyard.nova.check import CheckReport

app = typer.Typer()

_CONFIG_FLAGS = ("--config-file", "--config-dir")


class _OrderedConfigCommand(TyperCommand):
    """Records the order of the config flags, which determines their precedence."""

    @override
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta["config_flags"] = [flag for arg in args if (flag := arg.partition("=")[0]) in _CONFIG_FLAGS]
        return super().parse_args(ctx, args)


@app.command("nova-scheduler", cls=_OrderedConfigCommand)
def run_nova_scheduler(
    context: typer.Context,
    config_file: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE", help="A config file; repeatable. Default: nova.conf where Nova finds it."
        ),
    ] = None,
    config_dir: Annotated[
        list[Path] | None,
        typer.Option(
            exists=True,
            file_okay=False,
            metavar="DIR",
            help="A directory of *.conf files; repeatable. Default: nova.conf.d where Nova finds it.",
        ),
    ] = None,
    check: Annotated[
        bool,
        typer.Option(
            "--check", help="List the config files, and the settings and flavors that would be refused."
        ),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Replace OpenStack's nova-scheduler.

    It serves Nova's calls from RabbitMQ and claims in Placement. It needs no Redis and no agents.
    Later config flags override earlier ones, and OS_SECTION__OPTION variables override all.
    With --check it serves no call and claims nothing, and exits with 1 if anything would be refused.

    Examples:
      steelyard nova-scheduler --config-file /etc/nova/nova.conf --check
      steelyard nova-scheduler --config-file /etc/nova/nova.conf
    """
    try:
        from steelyard.nova import main
    except ModuleNotFoundError as error:
        raise InvalidRequest(f"{error.name} is missing: install steelyard[nova]") from None

    paths_by_flag = dict(zip(_CONFIG_FLAGS, (iter(config_file or ()), iter(config_dir or ())), strict=True))
    conf = load_scheduler_conf(
        [
            ConfigPath(path, is_directory=flag == "--config-dir")
            for flag in context.meta["config_flags"]
            if (path := next(paths_by_flag[flag], None))
        ]
    )
    if not check:
        asyncio.run(main.run_scheduler(conf))
        return
    report = asyncio.run(main.check_deployment(conf))
    (print_json if as_json else _print_report)(report)
    raise typer.Exit(int(bool(report.refused_settings or report.refused_flavors or report.unreachable)))


def _print_report(report: CheckReport) -> None:
    for source in report.sources:
        print_line(f"Read: {source}")
    for setting in report.refused_settings:
        print_line(f"Stops the start: {setting}")
    for cause in report.unreachable:
        print_line(f"Not checked: {cause}")
    if report.flavors is not None:
        print_line(f"{report.usable_hosts:,} of {format_count(report.hosts, 'host')} can take instances.")
        print_line(
            f"{len(report.refused_flavors):,} of {format_count(report.flavors, 'flavor')} would be refused."
        )
    if report.refused_flavors:
        print_table(("Flavor", "Needs"), report.refused_flavors.items(), indent=2)
    for note in report.notes:
        print_line(f"Note: {note}")
