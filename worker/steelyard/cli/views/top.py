"""Renders `steelyard top`. Names pass through `_render_text`, which neutralizes markup and escapes."""

from datetime import UTC, datetime

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from steelyard.cli.output import escape_control_characters, format_count
from steelyard.messages.admin import HostView, Status, Usage
from steelyard.messages.history import Decision
from steelyard.monitoring.fleet_poller import FleetSummary, count_unhealthy_devices, get_peak_utilization

_BAR_WIDTH = 20
_UUID_WIDTH = 36
# Two lines of heading, and a blank line and a header for each of three tables.
_FIXED_LINE_COUNT = 8
_OUTCOME_COLORS = {
    "placed": "green",
    "moved": "cyan",
    "refused": "red",
    "released": "dim",
    "preempted": "yellow",
    "build_failed": "red",
    "expired": "yellow",
}


def render_dashboard(
    summary: FleetSummary, width: int, height: int, error_message: str | None = None
) -> RenderableType:
    """Fit `summary` into `width` by `height` cells. `error_message` is why the last refresh failed."""
    status = summary.status
    name_width = _UUID_WIDTH if width >= 100 else width // 4
    row_count = max(height - _FIXED_LINE_COUNT, 3)
    usage = _build_usage_rows(status)[: row_count // 3]
    row_count -= len(usage)
    hosts = summary.hosts[: max(row_count // 2, row_count - len(summary.decisions))]
    decisions = summary.decisions[: row_count - len(hosts)]
    if status.lost:
        return Group(
            _render_summary(status),
            Text(escape_control_characters(f"Out of service: {status.lost}"), "bold red"),
        )
    subtitle = (
        f"fleet {status.fleet}, config version {status.config_version}" if status.fleet else "a fleet file"
    )
    return Group(
        _render_summary(status),
        _render_text(f"Not up to date: {error_message}", "bold red")
        if error_message
        else _render_text(subtitle, "dim"),
        "",
        _render_usage_table(usage, name_width),
        "",
        _render_host_table(hosts, summary, name_width),
        "",
        _render_decision_table(decisions, name_width)
        if decisions
        else _render_text("No decisions yet.", "dim"),
    )


def _render_summary(status: Status) -> Text:
    down_count = status.hosts - status.up
    gpu_count = sum(totals.total for totals in status.devices.values())
    unhealthy_count = sum(totals.unhealthy for totals in status.devices.values())
    return Text.assemble(
        (format_count(status.hosts, "host"), "bold"),
        f": {status.up:,} up, ",
        (f"{down_count:,} down", "red" if down_count else ""),
        f", {status.disabled:,} disabled   ",
        (format_count(status.instances, "instance"), "bold"),
        (f"   {format_count(gpu_count, 'GPU')}" if gpu_count else "", "bold"),
        (f": {unhealthy_count:,} unhealthy" if unhealthy_count else "", "red"),
        no_wrap=True,
    )


def _build_usage_rows(status: Status) -> list[tuple[str, Usage]]:
    """Return usage by resource, highest utilization first, since a short terminal truncates the list."""
    pools = [
        (f"{pool} {name}", usage)
        for pool, usage_by_class in status.pools.items()
        for name, usage in usage_by_class.items()
    ]
    gpus = [
        (f"{model} {name}".strip(), usage)
        for model, totals in status.devices.items()
        for name, usage in (
            ("GPUs", Usage(totals.available, totals.available - totals.unused)),
            ("GPU MiB", totals.memory_mb),
            ("GPU cores", totals.cores),
        )
    ]
    rows = [(name, usage) for name, usage in [*status.resources.items(), *pools, *gpus] if usage.capacity]
    return sorted(rows, key=lambda row: -row[1].used / row[1].capacity)


def _render_usage_table(rows: list[tuple[str, Usage]], name_width: int) -> Table:
    table = _create_table(
        _create_name_column("RESOURCE", name_width),
        _create_fixed_column("IN USE"),
        _create_number_column("USED"),
        _create_number_column("CAPACITY"),
    )
    for name, usage in rows:
        table.add_row(
            _render_text(name),
            _render_bar(usage.used / usage.capacity),
            f"{usage.used:,}",
            f"{usage.capacity:,}",
        )
    return table


def _render_host_table(hosts: list[HostView], summary: FleetSummary, name_width: int) -> Table:
    is_partial = summary.scanned_host_count < summary.status.hosts
    title = f"HOST ({summary.scanned_host_count:,} read)" if is_partial else "HOST"
    table = _create_table(
        _create_name_column(title, name_width),
        _create_number_column("INSTANCES"),
        _create_fixed_column("FULLEST"),
        _create_flexible_column(""),
    )
    for host in hosts:
        utilization, resource_class = get_peak_utilization(host)
        notes = Text(" ", no_wrap=True).join([_render_text(resource_class), *_render_host_warnings(host)])
        table.add_row(
            _render_text(host.name),
            f"{host.instance_count:,}",
            _render_bar(utilization, _BAR_WIDTH // 2),
            notes,
        )
    return table


def _render_host_warnings(host: HostView) -> list[Text]:
    unhealthy_count = count_unhealthy_devices(host)
    warnings = (
        (not host.up, "down", "red"),
        (not host.enabled, "disabled", "yellow"),
        (host.failed_builds, format_count(host.failed_builds, "failed build"), "red"),
        (unhealthy_count, format_count(unhealthy_count, "unhealthy GPU"), "red"),
    )
    return [_render_text(f"({message})", color) for applies, message, color in warnings if applies]


def _render_decision_table(decisions: list[Decision], name_width: int) -> Table:
    table = _create_table(
        _create_fixed_column("UTC"),
        _create_name_column("INSTANCE", name_width),
        _create_fixed_column("OUTCOME"),
        _create_flexible_column(""),
    )
    for decision in decisions:
        reason_suffix = f" ({decision.settled_by})" if decision.settled_by else ""
        table.add_row(
            f"{datetime.fromtimestamp(decision.at, UTC):%H:%M:%S}",
            _render_text(decision.instance),
            _render_text(decision.outcome, _OUTCOME_COLORS.get(decision.outcome, "")),
            _render_text(decision.reason or f"{decision.host or ''}{reason_suffix}"),
        )
    return table


def _render_bar(fraction: float, width: int = _BAR_WIDTH) -> Text:
    filled_width = round(min(fraction, 1) * width)
    color = "red" if fraction >= 0.9 else "yellow" if fraction >= 0.75 else "green"
    return Text.assemble(
        ("█" * filled_width, color), ("░" * (width - filled_width), "dim"), f" {fraction:4.0%}"
    )


def _create_table(*columns: Column) -> Table:
    return Table(*columns, box=None, pad_edge=False, expand=any(column.ratio for column in columns))


def _create_fixed_column(header: str) -> Column:
    return Column(header, no_wrap=True)


def _create_name_column(header: str, width: int) -> Column:
    return Column(header, no_wrap=True, max_width=width)


def _create_number_column(header: str) -> Column:
    return Column(header, no_wrap=True, justify="right")


def _create_flexible_column(header: str) -> Column:
    """Return a column that fills the remaining width."""
    return Column(header, no_wrap=True, ratio=1)


def _render_text(text: str, style: str = "") -> Text:
    return Text(escape_control_characters(text), style, no_wrap=True, overflow="ellipsis")
