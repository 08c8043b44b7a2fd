"""Parses the cells of amount columns, with their units."""

import re
from decimal import Decimal

from steelyard.formats.columns import AmountColumn
from steelyard.formats.table import Row

_MIB_PER_UNIT = {"m": 1, "g": 2**10, "t": 2**20}
_MIB_PER_RESOURCE_UNIT = {"MEMORY_MB": 1, "GPU_MEMORY": 1, "DISK_GB": 2**10, "EPHEMERAL_GB": 2**10}
_SIZE_SUFFIX_PATTERN = re.compile(r"(?<=[\d\s])([mgt])(i?b|i)?$", re.IGNORECASE)
_RATIO_AFFIX_PATTERN = re.compile(r"^1\s*:\s*(?=[2-9]|1.)|\s*(:\s*1|[x\u00d7%])$", re.IGNORECASE)


def parse_amount(row: Row, column: AmountColumn) -> Decimal | None:
    """Return the amount in `column`, unrounded, in the unit of its resource class. None if it is empty."""
    if (text := row.get_text(column.key)) is None:
        return None
    if column.resource not in _MIB_PER_RESOURCE_UNIT:
        return Decimal(row.get_int(column.key)) / (1000 if column.unit == "milli" else 1)
    suffix = _SIZE_SUFFIX_PATTERN.search(text)
    unit = (suffix[1].lower() if suffix else column.unit or "")[:1]
    digits = text[: suffix.start()].strip() if suffix else text
    number = row.get_number(column.key, integer_only=unit == "m", expect_thousands=unit != "t", digits=digits)
    if number and unit not in _MIB_PER_UNIT:
        raise row.build_error(column.key, "has no unit; add MB, GB or TB to the heading or the value")
    return (number or Decimal()) * _MIB_PER_UNIT.get(unit, 0) / _MIB_PER_RESOURCE_UNIT[column.resource]


def parse_percentage(row: Row, key: str, is_percent_column: bool) -> Decimal | None:
    """Return the cell in column `key` as a fraction, or None if it is not a percentage."""
    text = row.get_text(key)
    if text is None or not (is_percent_column or text.endswith("%")):
        return None
    percent = row.get_number(key, digits=text.removesuffix("%").strip()) or Decimal()
    if 0 < percent < 1 and not text.endswith("%"):
        raise row.build_error(key, f"could be {percent}% or {percent * 100:.0f}%; add % to the value")
    return percent / 100


def parse_ratio(row: Row, column: AmountColumn) -> float:
    """Parse an allocation ratio such as `4`, `4:1`, `4x` or `400%` from a cell that is not empty."""
    if (ratio := parse_percentage(row, column.key, column.unit == "percent")) is not None:
        if ratio < 1:
            raise row.build_error(
                column.key, f"could be a ratio of {ratio} or {ratio + 1}; give the ratio, without %"
            )
        return float(ratio)
    ratio = row.get_number(column.key, digits=_RATIO_AFFIX_PATTERN.sub("", row.require_text(column.key)))
    if ratio and ratio >= 100:
        raise row.build_error(column.key, "looks like a percentage; add % to the heading or the value")
    return float(ratio or 0)
