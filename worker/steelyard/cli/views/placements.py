"""Renders selections, rankings and decisions."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

import msgspec

from steelyard.cli.output import (
    format_amounts,
    format_count,
    format_inline,
    print_fields,
    print_line,
    print_table,
)
from steelyard.messages.admin import ClaimView
from steelyard.messages.history import Contender, Decision
from steelyard.messages.numa import NumaUse
from steelyard.messages.placing import Explanation, RankedHost, Selections
from steelyard.messages.reports import DeviceUse, PoolUse
from steelyard.util.cpu_lists import format_cpu_list

_EVENT_TEMPLATES = {
    "placed": "{instance} was placed on {host}",
    "moved": "{instance} began to move to {host}",
    "refused": "{instance} was refused",
    "released": "{instance} was released from {host}",
    "preempted": "{instance} was preempted on {host}",
    "adopted": "{instance} was adopted from a report of {host}",
    "move_finished": "The move to {host} was finished",
    "move_abandoned": "The move to {host} was abandoned",
    "build_failed": "The build on {host} failed",
    "expired": "The claim on {host} expired",
}
_NON_WEIGHER_REASONS = {
    "only host": "it was the only valid host",
    "preemption": "the choice of victims",
    "tie": "a tie, broken at random",
    "draw": "a random choice among the best hosts (host_subset_size)",
}


def show_selections(result: Selections) -> None:
    print_table(
        ("INSTANCE", "HOST", "ZONE", "WEIGHT", "POOLS", "CARDS", "NUMA", "PREEMPTED", "ALTERNATES"),
        (
            (
                selection.instance,
                selection.host,
                selection.zone,
                selection.weight,
                format_pool_uses(selection.pools),
                format_device_uses(selection.devices),
                format_numa_uses(selection.numa),
                ", ".join(selection.preempted),
                ", ".join(selection.alternates),
            )
            for selection in result.selections
        ),
        hide_empty=True,
    )


def show_explanation(result: Explanation) -> None:
    ranked = result.ranked
    host_count = result.valid + sum(result.rejected.values())
    summary = f"{result.valid:,} of {format_count(host_count, 'host')} can take it."
    print_line(f"{summary} The best {len(ranked):,}:" if 0 < len(ranked) < result.valid else summary)
    if ranked:
        _show_weights(
            ranked,
            POOLS=[format_pool_uses(host.pools) for host in ranked],
            NUMA=[format_numa_uses(host.numa) for host in ranked],
            PREEMPTED=[", ".join(host.preempted) for host in ranked],
            NOTES=["; ".join(host.notes) for host in ranked],
        )
    if device_rows := [
        (host.host, device.id, device.model, device.score, device.chosen)
        for host in ranked
        for device in host.devices
    ]:
        print_line()
        print_table(("HOST", "CARD", "MODEL", "SCORE", "CHOSEN"), device_rows)
    if result.rejected:
        print_line()
        print_table(("RULED OUT: HOSTS THAT", "COUNT"), result.rejected.items())


def show_decision(decision: Decision) -> None:
    print_line(_describe_event(decision))
    ask_fields = msgspec.to_builtins(decision.ask) or {}
    settled_by = decision.settled_by and _NON_WEIGHER_REASONS.get(
        decision.settled_by, f"the {decision.settled_by} weigher"
    )
    print_fields(
        {name: format_inline(value) for name, value in ask_fields.items()}
        | {"settled by": settled_by, "reason": decision.reason}
    )
    if decision.contenders:
        print_line()
        _show_weights(decision.contenders)
    print_line()
    for event in decision.later_events:
        print_line(_describe_event(event) + (f" Reason: {event.reason}." if event.reason else ""))


def show_location(instance: str, claims: Sequence[ClaimView]) -> None:
    hosts_by_state = {claim.state: claim.host for claim in claims}
    if "destination" in hosts_by_state:
        print_line(
            f"{instance} is now moving from {hosts_by_state['source']} to {hosts_by_state['destination']}."
        )
    elif claims:
        suffix = ", which has not reported it yet" if "listed" not in hosts_by_state else ""
        print_line(f"{instance} is now on {' and '.join(claim.host for claim in claims)}{suffix}.")
    else:
        print_line(f"{instance} is now on no host.")


def _describe_event(event: Decision) -> str:
    text = _EVENT_TEMPLATES[event.outcome].format(instance=event.instance, host=event.host)
    return f"{text} at {format_timestamp(event.at)}."


def format_pool_uses(uses: Iterable[PoolUse]) -> str:
    return ", ".join(f"{use.name} ({format_amounts(use.resources)})" for use in uses)


def format_device_uses(uses: Iterable[DeviceUse]) -> str:
    return ", ".join(f"{use.id} ({use.memory_mb} MiB, {use.cores} cores)" for use in uses)


def format_numa_uses(uses: Iterable[NumaUse]) -> str:
    return ", ".join(f"node {use.node} ({_format_numa_use(use)})" for use in uses)


def _format_numa_use(use: NumaUse) -> str:
    parts = [
        use.pinned_cpus and f"CPUs {format_cpu_list(use.pinned_cpus)}",
        format_amounts({name: amount for name, amount in use.resources.items() if name != "PCPU"}),
        use.page_size_kb and f"{use.page_size_kb} KiB pages",
    ]
    return "; ".join(str(part) for part in parts if part)


def format_timestamp(timestamp: float | None) -> str | None:
    return None if timestamp is None else f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%dT%H:%M:%SZ}"


def _show_weights(hosts: Sequence[RankedHost | Contender], **extra_columns: list[str]) -> None:
    """Print the weights of `hosts`, omitting weighers that score 0 for all of them."""
    weighers = [
        name
        for name in {name: None for host in hosts for name in host.weights}
        if any(host.weights.get(name) for host in hosts)
    ]
    print_table(
        ("HOST", "WEIGHT", *weighers, *extra_columns),
        (
            (host.host, host.weight, *(host.weights.get(name, 0.0) for name in weighers), *extra_cells)
            for host, *extra_cells in zip(hosts, *extra_columns.values(), strict=True)
        ),
        hide_empty=True,
    )
