import asyncio
from collections.abc import Callable
from typing import Annotated, Any

import typer

from steelyard.admin.fleet_file_editor import copy_host_settings
from steelyard.cli.edit_target import EditTarget, with_target
from steelyard.cli.options import AmqpUrlOption, DefaultListGroup, FleetOption, JsonOption, run_with_client
from steelyard.cli.output import format_count, print_json
from steelyard.cli.views.hosts import show_host, show_hosts
from steelyard.cli.views.outcomes import show_outcome
from steelyard.client.base import Client
from steelyard.client.paging import iter_pages
from steelyard.messages.admin import HostPage, HostView
from steelyard.messages.base import normalize_host_name
from steelyard.messages.errors import Conflict, NotFound
from steelyard.messages.placing import Done
from steelyard.messages.suggestions import format_suggestions

app = typer.Typer(
    cls=DefaultListGroup,
    help="""List, show, enable, disable or remove hosts.

    With no command it runs `list`.

    Examples:
      steelyard hosts
      steelyard hosts disable cmp-01 --reason "new firmware"
    """,
)

HostNamesArgument = Annotated[list[str], typer.Argument(help="Host names, in any letter case.")]
DeviceIdsOption = Annotated[
    list[str] | None, typer.Option("--card", metavar="ID", help="Only this device, not the host. Repeatable.")
]


@app.command("list")
def list_hosts(
    zone: Annotated[str | None, typer.Option(metavar="NAME", help="Only hosts in this zone.")] = None,
    tag: Annotated[str | None, typer.Option(metavar="NAME", help="Only hosts that have this tag.")] = None,
    fleet: FleetOption = None,
    amqp_url: AmqpUrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """List hosts and their devices, with used/capacity.

    Examples:
      steelyard hosts --zone az1
    """
    hosts = [
        host
        for host in run_with_client(_fetch_all_hosts, fleet, amqp_url)
        if zone in (None, host.zone) and tag in (None, *host.tags)
    ]
    if as_json:
        print_json(HostPage(hosts))
    else:
        show_hosts(hosts)


@app.command("show")
def describe_host(
    name: Annotated[str, typer.Argument(help="A host name, in any letter case.")],
    fleet: FleetOption = None,
    amqp_url: AmqpUrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show one host in detail.

    Examples:
      steelyard hosts show cmp-01
    """
    (print_json if as_json else show_host)(
        run_with_client(lambda client: client.get_host(name=name), fleet, amqp_url)
    )


@app.command("enable")
@with_target
def enable_hosts(names: HostNamesArgument, device_ids: DeviceIdsOption = None, *, target: EditTarget) -> None:
    """Enable hosts, or some of their devices, for new instances.

    Examples:
      steelyard hosts enable cmp-01
      steelyard hosts enable gpu-01 --card gpu3
    """

    def build_update(host: HostView) -> dict[str, Any]:
        return _build_device_update(host, device_ids, enabled=True) if device_ids else {"enabled": True}

    _print_result("Enabled", *_update_hosts(names, build_update, target), device_ids, target.as_json)


@app.command("disable")
@with_target
def disable_hosts(
    names: HostNamesArgument,
    reason: Annotated[str | None, typer.Option(metavar="TEXT", help="The reason, shown by `hosts`.")] = None,
    device_ids: DeviceIdsOption = None,
    *,
    target: EditTarget,
) -> None:
    """Disable hosts, or some of their devices, for new instances.

    Running instances are unaffected.

    Examples:
      steelyard hosts disable cmp-01 cmp-02 --reason "new firmware"
      steelyard hosts disable gpu-01 --card gpu3
    """

    def build_update(host: HostView) -> dict[str, Any]:
        update = _build_device_update(host, device_ids, enabled=False) if device_ids else {"enabled": False}
        return update if reason is None else update | {"reason": reason}

    _print_result("Disabled", *_update_hosts(names, build_update, target), device_ids, target.as_json)


@app.command("remove")
@with_target
def remove_hosts(
    names: HostNamesArgument,
    force: Annotated[bool, typer.Option("--force", help="Delete their instances too.")] = False,
    *,
    target: EditTarget,
) -> None:
    """Delete hosts and their settings.

    A host whose agent is still running registers again as a new host.

    Examples:
      steelyard hosts remove cmp-01
    """

    async def delete_hosts(client: Client) -> dict[str, HostView]:
        hosts = await _fetch_hosts_by_name(client, names)
        for host in hosts.values():
            if host.instance_count and not force:
                formatted_count = format_count(host.instance_count, "instance")
                raise Conflict(
                    f"{host.name} holds {formatted_count}: move or release them first, or pass --force"
                )
        await asyncio.gather(*(client.remove_host(name=host.name, force=force) for host in hosts.values()))
        return hosts

    with target.edit_document() as document:
        hosts = target.run_operation(delete_hosts)
        document["hosts"] = [
            host_entry
            for host_entry in document.get("hosts", ())
            if normalize_host_name(host_entry["name"]) not in hosts
        ]
    _print_result("Removed", hosts, Done(), None, target.as_json)


async def _fetch_all_hosts(client: Client) -> list[HostView]:
    return [host async for page in iter_pages(client.list_hosts) for host in page.hosts]


def _update_hosts(
    names: list[str], build_update: Callable[[HostView], dict[str, Any]], target: EditTarget
) -> tuple[dict[str, HostView], Done]:
    async def apply_updates(client: Client) -> tuple[dict[str, HostView], Done]:
        hosts = await _fetch_hosts_by_name(client, names)
        updates = {host.name: build_update(host) for host in hosts.values()}
        results = await asyncio.gather(
            *(
                client.set_host(name=name, list_unchanged=not target.as_json, **fields)
                for name, fields in updates.items()
            )
        )
        unchanged_names = tuple(name for result in results for name in result.unchanged)
        return await _fetch_hosts_by_name(client, names), Done(unchanged_names)

    with target.edit_document() as document:
        hosts, result = target.run_operation(apply_updates)
        copy_host_settings(document, hosts.values())
    return hosts, result


async def _fetch_hosts_by_name(client: Client, names: list[str]) -> dict[str, HostView]:
    """Return the hosts in `names` by key. Raises NotFound for an unknown name."""
    hosts = await asyncio.gather(*(client.get_host(name=name) for name in names))
    return {normalize_host_name(host.name): host for host in hosts}


def _build_device_update(host: HostView, device_ids: list[str], *, enabled: bool) -> dict[str, Any]:
    """Return the `set_host` fields for `device_ids`, which may name a disabled device that is unreported."""
    known_ids = sorted({*host.disabled_devices, *(device.id for device in host.devices)})
    for device in device_ids:
        if device not in known_ids:
            raise NotFound(f"{host.name} has no device {device!r}; {format_suggestions(device, known_ids)}")
    return {"enable_devices" if enabled else "disable_devices": device_ids}


def _print_result(
    verb: str, hosts: dict[str, HostView], result: Done, device_ids: list[str] | None, as_json: bool
) -> None:
    if as_json:
        print_json(result)
    else:
        action = f"{verb} {', '.join(device_ids)} on" if device_ids else verb
        show_outcome([host.name for host in hosts.values()], result, action, "that was already the state of")
