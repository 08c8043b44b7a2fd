"""`steelyard agent`."""

import asyncio
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import typer
from typer import Argument, Option

import steelyard
from steelyard.agent import main_loop, simulation
from steelyard.agent.fleet_id import PersistentFleetId, get_default_state_directory
from steelyard.agent.machine import Machine
from steelyard.agent.reporter import Reporter
from steelyard.agent.settings import Settings, build_settings
from steelyard.agent.synthetic_hosts import generate_hosts
from steelyard.cli import parsers
from steelyard.cli.options import AmqpUrlOption
from steelyard.cli.output import format_count, print_line
from steelyard.formats.fleet_file import dump_yaml, read_document
from steelyard.messages import limits
from steelyard.messages.codec import convert_value
from steelyard.messages.errors import InvalidRequest
from steelyard.messages.reports import BuildFailure, HostReport
from steelyard.util import logs

app = typer.Typer()

RepeatedValues = list[str] | None
ConfigOption = Annotated[Path | None, Option(metavar="FILE", help="The agent's settings, as YAML or JSON.")]
NameOption = Annotated[str | None, Option(metavar="HOST", help="The host's name; the machine's if unset.")]


@app.callback(invoke_without_command=True)
def run_agent(
    ctx: typer.Context,
    config: ConfigOption = None,
    name: NameOption = None,
    zone: Annotated[str | None, Option(metavar="NAME", help="The host's availability zone.")] = None,
    cell: Annotated[str | None, Option(metavar="NAME", help="The host's cell.")] = None,
    rack: Annotated[str | None, Option(metavar="NAME", help="The host's rack.")] = None,
    trait: Annotated[RepeatedValues, Option(metavar="NAME", help="A trait of the host.")] = None,
    label: Annotated[
        RepeatedValues, Option(metavar="KEY=VALUE", help="A label for conditions to read.")
    ] = None,
    total: Annotated[
        RepeatedValues, Option(metavar="CLASS=N", help="A total, overriding the measured one.")
    ] = None,
    reserved: Annotated[
        RepeatedValues, Option(metavar="CLASS=N", help="An amount reserved for the host.")
    ] = None,
    ratio: Annotated[
        RepeatedValues, Option(metavar="CLASS=X", help="An allocation ratio; 1 if unset.")
    ] = None,
    cpu_shared_set: Annotated[
        str | None, Option(metavar="CPUS", help="The CPUs that serve VCPU, such as 0-3,^2.")
    ] = None,
    cpu_dedicated_set: Annotated[str | None, Option(metavar="CPUS", help="The CPUs that serve PCPU.")] = None,
    disk_path: Annotated[
        str | None, Option(metavar="DIR", help="The instances' disk directory; / if unset.")
    ] = None,
    libvirt: Annotated[str | None, Option(metavar="URI", help="List instances from this libvirt.")] = None,
    state_dir: Annotated[Path | None, Option(metavar="DIR", help="The directory for the fleet id.")] = None,
    simulate: Annotated[
        int | None, Option(metavar="N", min=1, max=limits.HOSTS, help="Run N synthetic hosts instead.")
    ] = None,
    once: Annotated[bool, Option("--once", help="Send one report and exit.")] = False,
    show: Annotated[bool, Option("--print", help="Print the report as a fleet file; send nothing.")] = False,
    amqp_url: AmqpUrlOption = None,
) -> None:
    """Report this machine, or synthetic hosts.

    Examples:
      steelyard agent --zone az1 --ratio VCPU=4 --reserved MEMORY_MB=8192 --print
      steelyard agent --config /etc/steelyard/agent.yaml --libvirt qemu:///system
      steelyard agent --simulate 1000
    """
    if ctx.invoked_subcommand:
        _reject_flags(ctx, f"goes after {ctx.invoked_subcommand}, if it applies there")
        return
    logs.configure_logging()
    if simulate:
        _reject_flags(
            ctx, "does not apply to synthetic hosts", allowed_flags=("simulate", "once", "show", "amqp_url")
        )
        hosts = generate_hosts(simulate, seed=0)
        if show:
            _print_fleet(hosts)
        else:
            asyncio.run(_report_synthetic_hosts(_require_amqp_url(amqp_url), hosts, once))
        return
    settings = _load_settings(
        config,
        name=name,
        zone=zone,
        cell=cell,
        rack=rack,
        traits=trait,
        labels=parsers.parse_pairs(label, "--label"),
        inventory=_parse_inventory(total, reserved, ratio),
        cpu_shared_set=cpu_shared_set,
        cpu_dedicated_set=cpu_dedicated_set,
        disk_path=disk_path,
        libvirt=libvirt,
    )
    machine = Machine(settings)
    if show:
        _print_fleet([asyncio.run(machine.require_report())])
    else:
        asyncio.run(
            _report_machine(
                _require_amqp_url(amqp_url), machine, state_dir or get_default_state_directory(), once
            )
        )


@app.command("build-failure")
def report_build_failure(
    instance: Annotated[str, Argument(help="The instance that could not be built.")],
    cause: Annotated[
        Literal["host", "request"], Option(help="The cause; only `host` penalizes the host.")
    ] = "host",
    config: ConfigOption = None,
    name: NameOption = None,
    amqp_url: AmqpUrlOption = None,
) -> None:
    """Report a failed build on this host, which releases the instance's claim here.

    Examples:
      steelyard agent build-failure 6f1c --config /etc/steelyard/agent.yaml
      steelyard agent build-failure 6f1c --cause request
    """
    host = _load_settings(config, name=name).name
    failure = convert_value({"host": host, "instance": instance, "cause": cause}, BuildFailure)

    async def send_report() -> None:
        async with steelyard.connect(_require_amqp_url(amqp_url)) as client:
            await client.send("report_build_failure", failure)

    asyncio.run(send_report())
    print_line(f"Reported that {instance} failed on {host}.")


async def _report_machine(amqp_url: str, machine: Machine, state_dir: Path, once: bool) -> None:
    fleet_id = PersistentFleetId(state_dir)
    if not once:
        return await main_loop.run_until_signal(main_loop.run_agent(amqp_url, machine, fleet_id))
    async with steelyard.connect(amqp_url) as client:
        report = await machine.require_report()
        await Reporter(client, fleet_id).send_report(report)
    print_line(f"Reported {report.name}.")


async def _report_synthetic_hosts(amqp_url: str, hosts: list[HostReport], once: bool) -> None:
    if not once:
        return await main_loop.run_until_signal(simulation.run_simulation(amqp_url, hosts))
    async with steelyard.connect(amqp_url) as client:
        await simulation.report_hosts_once(client, hosts)
    print_line(f"Reported {format_count(len(hosts), 'synthetic host')}.")


def _print_fleet(hosts: list[HostReport]) -> None:
    typer.echo(dump_yaml({"hosts": msgspec.json.decode(msgspec.json.encode(hosts))}), nl=False)


def _load_settings(config_path: Path | None, **flags: Any) -> Settings:
    return build_settings(read_document(config_path) if config_path else None, flags)


def _parse_inventory(
    total: RepeatedValues, reserved: RepeatedValues, ratio: RepeatedValues
) -> dict[str, dict[str, float | None]]:
    try:
        ratios = {name: float(text) for name, text in parsers.parse_pairs(ratio, "--ratio").items()}
    except ValueError as error:
        raise InvalidRequest(f"--ratio: {error}") from None
    totals, reserved_amounts = (
        parsers.parse_resources(total, "--total"),
        parsers.parse_resources(reserved, "--reserved"),
    )
    return {
        name: {
            "total": totals.get(name),
            "reserved": reserved_amounts.get(name),
            "allocation_ratio": ratios.get(name),
        }
        for name in totals | reserved_amounts | ratios
    }


def _require_amqp_url(amqp_url: str | None) -> str:
    if not amqp_url:
        raise InvalidRequest("no fleet to report to: set STEELYARD_AMQP_URL, or pass --amqp-url")
    return amqp_url


def _reject_flags(ctx: typer.Context, reason: str, allowed_flags: tuple[str, ...] = ()) -> None:
    for flag in ctx.command.params:
        source = ctx.get_parameter_source(flag.name or "")
        if source and source.name == "COMMANDLINE" and flag.name not in allowed_flags:
            raise InvalidRequest(f"{flag.opts[0]} {reason}")
