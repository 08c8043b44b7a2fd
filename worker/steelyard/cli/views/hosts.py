"""Renders hosts and their devices."""

from collections.abc import Sequence

from steelyard.cli.output import format_inline, print_fields, print_line, print_table
from steelyard.messages.admin import DeviceView, HostView
from steelyard.messages.numa import NumaNodeView
from steelyard.util.cpu_lists import format_cpu_list

_MAIN_CLASSES = ("VCPU", "MEMORY_MB", "DISK_GB")


def show_hosts(hosts: Sequence[HostView]) -> None:
    if not hosts:
        print_line("No hosts found.")
        return
    headers = ("HOST", "STATE", "ZONE", "INSTANCES", *_MAIN_CLASSES, "OTHER", "FAILURES", "TAGS", "REASON")
    print_table(headers, map(_build_host_row, hosts), hide_empty=True)
    _show_devices(hosts)


def show_host(host: HostView) -> None:
    print_line(host.name, bold=True)
    print_fields(
        {
            "state": _format_state(host),
            "reason": host.reason,
            "zone": host.zone,
            "cell": host.cell,
            "rack": host.rack,
            "instances": host.instance_count,
            "I/O operations": host.io_ops,
            "failed builds": host.failed_builds,
            "tags": format_inline(host.tags),
            "traits": format_inline(host.traits),
            "labels": format_inline(host.labels),
        }
    )
    print_line()
    usage_rows = ((name, host.used.get(name, 0), capacity) for name, capacity in host.capacity.items())
    print_table(
        ("CLASS", "USED", "CAPACITY", "FREE"), ((*usage, usage[2] - usage[1]) for usage in usage_rows)
    )
    _show_devices([host])
    if host.numa_nodes:
        print_line()
        print_table(
            ("NODE", "VCPU", "PCPU", "PINNED", "MEMORY_MB BY PAGE KiB", "OTHER"),
            map(_build_node_row, host.numa_nodes),
            hide_empty=True,
        )


def _build_node_row(node: NumaNodeView) -> tuple[object, ...]:
    usage = {
        name: _format_usage(node.used.get(name, 0), total) for name, total in node.capacity.items() if total
    }
    usage.pop("MEMORY_MB", None)
    pages = {size: _format_usage(node.used_pages_mb[size], total) for size, total in node.pages_mb.items()}
    return (
        node.id,
        usage.pop("VCPU", None),
        usage.pop("PCPU", None),
        format_cpu_list(node.pinned_cpus),
        format_inline(pages),
        format_inline(usage),
    )


def _build_host_row(host: HostView) -> tuple[object, ...]:
    usage_by_class = {
        name: _format_usage(host.used.get(name, 0), capacity) for name, capacity in host.capacity.items()
    }
    main_usage = [usage_by_class.pop(name, None) for name in _MAIN_CLASSES]
    return (
        host.name,
        _format_state(host),
        host.zone,
        host.instance_count,
        *main_usage,
        format_inline(usage_by_class),
        host.failed_builds or None,
        format_inline(host.tags),
        host.reason,
    )


def _format_state(host: HostView) -> str:
    if host.enabled:
        return "up" if host.up else "down"
    return "disabled" if host.up else "down, disabled"


def _show_devices(hosts: Sequence[HostView]) -> None:
    if rows := [(host.name, *_build_device_row(device)) for host in hosts for device in host.devices]:
        print_line()
        print_table(("HOST", "CARD", "MODEL", "STATE", "SLOTS", "CORES", "MEMORY_MB"), rows)


def _build_device_row(device: DeviceView) -> tuple[str, ...]:
    faults = ["unhealthy"] * (not device.healthy) + ["disabled"] * (not device.enabled)
    return (
        device.id,
        device.model,
        format_inline(faults) or "ok",
        _format_usage(device.used.slots, device.size.slots),
        _format_usage(device.used.cores, device.size.cores),
        _format_usage(device.used.memory_mb, device.size.memory_mb),
    )


def _format_usage(used: int, capacity: int) -> str:
    return f"{used:,}/{capacity:,}"
