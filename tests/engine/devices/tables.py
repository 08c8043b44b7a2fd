"""Host tables with devices, for testing the allocator without a fleet."""

from steelyard.engine.state.host_table import HostTable
from steelyard.engine.state.usage import get_device_counter_names


def build_host_table(*hosts):
    """Each of `hosts` is a list of devices, and the amounts in use by device id."""
    table = HostTable()
    for index, (devices, used) in enumerate(hosts):
        row = table.get_or_create_row(str(index))
        for device_id, amounts in used.items():
            add_device_usage(table, row, device_id, amounts)
        table.devices.update_devices(row, devices, ())
    return table


def add_device_usage(table, row, device_id, amounts):
    table.devices.add_usage(row, dict(zip(get_device_counter_names(device_id), amounts, strict=True)), 1)
    table.journal.mark_dirty(row)
