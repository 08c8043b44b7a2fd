from typing import Annotated

import msgspec
import typer

from steelyard.cli.edit_target import EditTarget, with_target
from steelyard.cli.option_groups import expand_dataclass_options
from steelyard.cli.options import AmqpUrlOption, DefaultListGroup, FleetOption, JsonOption, run_with_client
from steelyard.cli.output import (
    format_amounts,
    format_count,
    print_json,
    print_line,
    print_table,
)
from steelyard.cli.parsers import parse_duration
from steelyard.cli.request_options import BLOCK_FLAGS, RequestFlags
from steelyard.cli.views.placements import format_timestamp
from steelyard.client.base import Client
from steelyard.formats.text import format_name_list
from steelyard.messages.admission import CreateReservation, ReservationView
from steelyard.messages.codec import convert_value

app = typer.Typer(
    cls=DefaultListGroup,
    help="""List, create or delete reservations: capacity that is kept for a project, or for failover.

    With no command it runs `list`.

    Examples:
      steelyard reservation
      steelyard reservation create launch --count 20 --flavor m1.large --project shop
    """,
)

NameArgument = Annotated[str, typer.Argument(help="The reservation's name.")]


@app.command("list")
def list_reservations(
    fleet: FleetOption = None, amqp_url: AmqpUrlOption = None, as_json: JsonOption = False
) -> None:
    """List the reservations, with their hosts and instances.

    Examples:
      steelyard reservation list
    """
    result = run_with_client(lambda client: client.list_reservations(), fleet, amqp_url)
    if as_json:
        print_json(result)
    elif result.reservations:
        _show_reservations(result.reservations)
    else:
        print_line("The fleet has no reservations.")


@app.command("create")
@with_target
@expand_dataclass_options("request", RequestFlags, BLOCK_FLAGS)
def create_reservation(
    name: NameArgument,
    *,
    count: Annotated[int, typer.Option(metavar="N", help="The number of blocks of this size.")] = 1,
    request: RequestFlags,
    expires_in: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Delete it after this long, such as 12h or 30d.")
    ] = None,
    target: EditTarget,
) -> None:
    """Reserve blocks of one size: all of them, or none.

    Without --project, the reservation serves only moves, of any project.

    Examples:
      steelyard reservation create launch --count 20 --flavor m1.large --project shop --expires-in 30d
      steelyard reservation create failover --vcpu 64 --ram 256G --zone az1
    """

    async def reserve_blocks(client: Client) -> tuple[CreateReservation, bool, ReservationView]:
        fields = await request.expand_params(client)
        fields.pop("labels", None)
        fields |= {"name": name, "count": count, "expires_in_s": parse_duration(expires_in, "--expires-in")}
        definition = convert_value(msgspec.to_builtins(fields), CreateReservation)
        existed = any(item.name == name for item in (await client.list_reservations()).reservations)
        return definition, existed, await client.send("create_reservation", definition)

    with target.edit_document() as document:
        definition, existed, reservation = target.run_operation(reserve_blocks)
        entries = {entry["name"]: entry for entry in document.get("reservations", ())}
        entries[name] = msgspec.json.decode(msgspec.json.encode(definition))
        document["reservations"] = list(entries.values())
    if target.as_json:
        print_json(reservation)
    else:
        _show_reservations([reservation])
        if existed:
            print_line("Nothing changed: it exists already, with this definition.")


@app.command("delete")
@with_target
def delete_reservation(name: NameArgument, target: EditTarget) -> None:
    """Delete a reservation. Its instances stay, as ordinary ones.

    Examples:
      steelyard reservation delete launch
    """
    with target.edit_document() as document:
        result = target.run_operation(
            lambda client: client.delete_reservation(name=name, list_unchanged=not target.as_json)
        )
        document["reservations"] = [
            entry for entry in document.get("reservations", ()) if entry["name"] != name
        ]
    if target.as_json:
        print_json(result)
    else:
        print_line(
            f"Nothing changed: no reservation is named {name}." if result.unchanged else f"Deleted {name}."
        )


def _show_reservations(reservations: list[ReservationView]) -> None:
    headers = ("RESERVATION", "PROJECT", "BLOCKS", "UNPLACED", "INSTANCES", "BLOCK", "HOSTS", "EXPIRES")
    print_table(headers, map(_build_row, reservations), hide_empty=True)


def _build_row(reservation: ReservationView) -> tuple[object, ...]:
    block = format_amounts(reservation.block.resources or {})
    if device_count := sum(entry.count for entry in reservation.block.devices or ()):
        block = f"{block} {format_count(device_count, 'GPU')}".lstrip()
    return (
        reservation.name,
        reservation.project or "(moves only)",
        reservation.count,
        reservation.unplaced or None,
        reservation.instance_count,
        block,
        format_name_list([f"{host} ({count})" for host, count in reservation.hosts.items()]),
        format_timestamp(reservation.expires_at),
    )
