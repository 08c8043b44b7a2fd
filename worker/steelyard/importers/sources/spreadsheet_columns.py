"""Classifies the columns of a spreadsheet of hosts."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

from steelyard.formats.columns import AmountColumn, find_amount_columns, find_attribute_columns
from steelyard.importers.exports import to_custom_class
from steelyard.messages.errors import InvalidRequest

_ATTRIBUTES = (
    *("name", "zone", "cell", "rack", "enabled", "disabled", "status", "state", "reason", "traits"),
    *("gpus", "gpu_model", "sockets", "cores_per_socket", "threads_per_core"),
)
# Labels that plans read, under these names.
_LABEL_ATTRIBUTES = ("cpu_vendor", "cpu_arch")
_SECRET_COLUMN_PATTERN = re.compile("passw|passphrase|pwd|pass$|secret|token|credential|key$")


@dataclass
class ColumnMapping:
    """Column keys by attribute. `amounts` is keyed by resource class and inventory field.

    `other_cpu_columns` count CPUs too, with lower precedence than the one in `amounts`.
    """

    attributes: dict[str, str] = field(default_factory=dict)
    amounts: dict[tuple[str, str], AmountColumn] = field(default_factory=dict)
    other_cpu_columns: list[AmountColumn] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict)
    secrets: list[str] = field(default_factory=list)


def is_header(keys: Collection[str]) -> bool:
    attributes = find_attribute_columns(keys, _ATTRIBUTES)
    return "name" in attributes and (len(attributes) > 1 or bool(find_amount_columns(keys)))


def classify_columns(headings: dict[str, str]) -> ColumnMapping:
    columns = ColumnMapping(find_attribute_columns(headings, _ATTRIBUTES))
    columns.labels = find_attribute_columns(headings, _LABEL_ATTRIBUTES)
    for column in find_amount_columns(headings):
        if column.resource == "EPHEMERAL_GB":
            continue
        is_unused = columns.amounts.setdefault((column.resource, column.field), column) != column
        if is_unused and (column.resource, column.field) == ("VCPU", "total"):
            columns.other_cpu_columns.append(column)
    cpu_column = columns.amounts.get(("VCPU", "total"))
    if "cores_per_socket" in columns.attributes and cpu_column and cpu_column.word in ("cpu", "cpus"):
        # Beside `Cores per CPU`, a CPU is a socket.
        columns.attributes.setdefault("sockets", columns.amounts.pop(("VCPU", "total")).key)
    assigned_keys = {*columns.attributes.values(), *columns.labels.values()}
    assigned_keys.update(column.key for column in columns.amounts.values())
    for key, heading in headings.items():
        if key in assigned_keys:
            continue
        if heading.upper().startswith("CUSTOM_"):
            columns.amounts[to_custom_class(heading), "total"] = AmountColumn(key, to_custom_class(heading))
        elif _SECRET_COLUMN_PATTERN.search(key):
            columns.secrets.append(heading)
        else:
            columns.labels["_".join(re.findall(r"\w+", heading.lower().replace("%", " percent"))) or key] = (
                key
            )
    for (resource, _), column in columns.amounts.items():
        is_derived = resource == "VCPU" and "cores_per_socket" in columns.attributes
        if (resource, "total") not in columns.amounts and not is_derived:
            raise InvalidRequest(f"there is a column {headings[column.key]}, but none for the total")
    return columns
