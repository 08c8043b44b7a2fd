"""Parses option values: sizes, KEY=VALUE pairs and pool entries."""

import re
from collections.abc import Iterable
from fractions import Fraction
from typing import Any, Literal

from steelyard.messages.errors import InvalidRequest
lazy from steelyard.formats import times

_KIBIBYTES_PER_UNIT = {"K": 1, "M": 1024, "G": 1024**2, "T": 1024**3}
_DECIMAL_PATTERN = r"([0-9]{1,15}(?:\.[0-9]{1,9})?)"


def parse_pairs(texts: Iterable[str] | None, flag: str) -> dict[str, str]:
    values_by_key: dict[str, str] = {}
    for text in texts or ():
        key, separator, value = text.partition("=")
        if not key or not separator:
            raise InvalidRequest(f"{flag}: expected NAME=VALUE, got {text!r}")
        if key in values_by_key:
            raise InvalidRequest(f"{flag}: {key} is specified twice")
        values_by_key[key] = value
    return values_by_key


def parse_resources(texts: Iterable[str] | None, flag: str) -> dict[str, int]:
    amounts_by_class = parse_pairs(texts, flag)
    for name, amount in amounts_by_class.items():
        if not re.fullmatch("[0-9]{1,15}", amount):
            raise InvalidRequest(f"{flag}: {name} needs a whole number, 0 or more, got {amount!r}")
    return {name: int(amount) for name, amount in amounts_by_class.items()}


def parse_size(text: str | None, unit: Literal["K", "M", "G"], flag: str) -> int | None:
    """Parse `8192`, `8G` or `1.5TiB` as a number of `unit`. Units are binary, as in OpenStack."""
    if text is None:
        return None
    match = re.fullmatch(_DECIMAL_PATTERN + r" ?(?:([KMGT])(?:I?B|I)?)?", text.upper())
    if match is None:
        raise InvalidRequest(f"{flag}: expected a number of {unit}iB or a size such as 8G, got {text!r}")
    amount = Fraction(match[1]) * _KIBIBYTES_PER_UNIT[match[2] or unit] / _KIBIBYTES_PER_UNIT[unit]
    if amount.denominator != 1:
        raise InvalidRequest(f"{flag}: {text} is not a whole number of {unit}iB")
    return int(amount)


def parse_duration(text: str | None, flag: str) -> float | None:
    """Return `90`, `15m` or `30d` in seconds."""
    try:
        return None if text is None else times.parse_duration(text)
    except ValueError as error:
        raise InvalidRequest(f"{flag}: {error}") from None


def parse_page_size(text: str | None) -> str | int | None:
    """Return `small`, `large` or `any`, or a size in KiB."""
    if text and text.lower() in ("small", "large", "any"):
        return text.lower()
    return parse_size(text, "K", "--page-size")


def parse_device_memory(text: str | None) -> dict[str, Any]:
    if text is None:
        return {}
    if percent_match := re.fullmatch(_DECIMAL_PATTERN + "%", text):
        return {"memory_percent": float(percent_match[1])}
    return {"memory_mb": parse_size(text, "M", "--gpu-memory")}


def parse_pool_entry(text: str) -> dict[str, Any]:
    match = re.fullmatch(r"(storage|network)(?:/(.+))?:([^:]+)", text)
    if match is None:
        raise InvalidRequest(
            f"--pool: expected the form network:IPV4_ADDRESS=1 or storage/NAME:DISK_GB=40, got {text!r}"
        )
    entry = {"kind": match[1], "resources": parse_resources(match[3].split(","), "--pool")}
    return entry | {"name": match[2]} if match[2] else entry
