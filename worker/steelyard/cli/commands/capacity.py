import typer

from steelyard.cli.options import AmqpUrlOption, FleetOption, JsonOption, run_awaitable, run_with_client
from steelyard.cli.output import format_count, print_json, print_line, print_table
from steelyard.cli.planning_options import (
    AddHostsOption,
    LikeOption,
    build_searches,
    load_snapshot,
    parse_purchase,
)
from steelyard.cli.request_options import RequestFlags, fetch_flavors, with_request_flags
from steelyard.cli.views.plans import show_assumptions
from steelyard.client.base import Client
from steelyard.client.embedded import EmbeddedClient
from steelyard.formats.text import format_name_list
from steelyard.planning.capacity import CapacityCount, CapacityTable, FlavorCapacity, build_capacity_table
from steelyard.service.in_memory import InMemoryService

app = typer.Typer()


@app.command("capacity")
@with_request_flags
def show_capacity(
    request: RequestFlags,
    add_hosts: AddHostsOption = None,
    like: LikeOption = None,
    fleet: FleetOption = None,
    amqp_url: AmqpUrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Count how many more instances of one size fit; with no size, of each flavor in each zone.

    Each count is independent: it is what fits if nothing else is placed.

    Examples:
      steelyard capacity
      steelyard capacity --vcpu 4 --ram 8G --zone az-a
      steelyard capacity --add-hosts 10 --like cmp-a01 --fleet fleet.yaml
    """
    purchase = parse_purchase(add_hosts, like)
    # A live fleet is queried directly where possible, since callers may not copy it.
    snapshot = load_snapshot(fleet, amqp_url) if fleet or purchase else None

    async def query_capacity(client: Client) -> None:
        flavors = await fetch_flavors(client)
        searches, has_size = build_searches(request, flavors), "resources" in request.build_params(flavors)
        by_zone = request.zone is None and not has_size
        table = await build_capacity_table(client, searches, by_zone=by_zone)
        if snapshot and purchase:
            snapshot.add_hosts(*purchase)
            baseline, table = table, await build_capacity_table(client, searches, by_zone=by_zone)
            table.record_gains(baseline)
        for row in table.flavors:
            row.assumptions = (
                snapshot.list_assumptions(searches[row.flavor]["resources"], [row.flavor]) if snapshot else []
            )
        if not has_size:
            (print_json if as_json else _show_capacity_table)(table)
        elif as_json:
            (row,) = table.flavors
            extra_fields = {"gain": row.total.gain} if purchase else {}
            result = await client.call("capacity", searches[row.flavor])
            print_json(result | extra_fields | ({"assumptions": row.assumptions} if row.assumptions else {}))
        else:
            _show_capacity_count(table.flavors[0])

    if snapshot:
        now = snapshot.view.now
        run_awaitable(query_capacity(EmbeddedClient(InMemoryService(lambda: now, engine=snapshot.engine))))
    else:
        run_with_client(query_capacity, None, amqp_url)


def _show_capacity_count(row: FlavorCapacity) -> None:
    total, marker = row.total, "*" * bool(row.assumptions)
    if total.count:
        gain = "" if total.gain is None else f", {total.gain:,} of them from the added hosts"
        verb = "run" if len(total.bottlenecks) > 1 else "runs"
        print_line(
            f"Room for {'at least ' * total.is_lower_bound}"
            f"{format_count(total.count, 'instance')}{marker}{gain}; "
            f"{_format_bottlenecks(total)} {verb} out first."
        )
    else:
        print_line(f"No room{marker}: {total.why_none}.")
    show_assumptions(row.assumptions)


def _show_capacity_table(table: CapacityTable) -> None:
    print_table(
        ["FLAVOR", *table.zones, "TOTAL", "RUNS OUT FIRST"],
        [
            [
                row.flavor + "*" * bool(row.assumptions),
                *map(_format_count_cell, (*row.zones.values(), row.total)),
                _format_limiting_resources(row),
            ]
            for row in table.flavors
        ],
    )
    reasons = [reason for row in table.flavors for reason in _format_zero_capacity_reasons(row)]
    if any(count.depends_on_policy for row in table.flavors for count in (row.total, *row.zones.values())):
        reasons.append("Policies may give another result for another --project.")
    assumptions = list(dict.fromkeys(text for row in table.flavors for text in row.assumptions))
    for line in ["", *reasons] if reasons or assumptions else ():
        print_line(line)
    show_assumptions(assumptions)


def _format_count_cell(capacity_count: CapacityCount) -> int | str:
    prefix, suffix = (
        ">=" * capacity_count.is_lower_bound,
        f" ({capacity_count.gain:+,})" if capacity_count.gain else "",
    )
    return f"{prefix}{capacity_count.count:,}{suffix}" if prefix or suffix else capacity_count.count


def _format_bottlenecks(capacity_count: CapacityCount) -> str:
    names = " and ".join(capacity_count.bottlenecks or [capacity_count.limited_by or "an undetermined limit"])
    return f"{names} (in pools)" if capacity_count.limited_by == "pools" != names else names


def _format_limiting_resources(row: FlavorCapacity) -> str | None:
    """Return the fleet's bottlenecks, and then those of the zones that differ."""
    if not row.total.count:
        return None
    zones_by_limit: dict[str, list[str]] = {}
    for zone, capacity_count in row.zones.items():
        if capacity_count.count and set(capacity_count.bottlenecks) != set(row.total.bottlenecks):
            zones_by_limit.setdefault(_format_bottlenecks(capacity_count), []).append(zone)
    zone_limits = (f"{limit} in {format_name_list(zones)}" for limit, zones in zones_by_limit.items())
    is_covered = (
        sum(row.zones[zone].count for zones in zones_by_limit.values() for zone in zones) == row.total.count
    )
    return "; ".join([*([] if is_covered else [_format_bottlenecks(row.total)]), *zone_limits])


def _format_zero_capacity_reasons(row: FlavorCapacity) -> list[str]:
    if not row.total.count:
        return [f"No {row.flavor} fits: {row.total.why_none}."]
    return [
        f"No {row.flavor} fits in {zone}: {capacity_count.why_none}."
        for zone, capacity_count in row.zones.items()
        if not capacity_count.count
    ]
