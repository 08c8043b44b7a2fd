"""Terminal output. Names come from users, so every function escapes control characters."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import batched, repeat
from typing import Any

import typer
lazy import msgspec
lazy from rich.cells import cell_len

# A longer cell misaligns only its own row, instead of widening the column.
MAX_COLUMN_WIDTH = 60
_LINES_PER_WRITE = 1_000


def escape_control_characters(text: str) -> str:
    """Return `text` with non-printable characters escaped, such as `\\x1b` or `\\n`."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def print_line(line: str = "", *, bold: bool = False, color: str | None = None) -> None:
    """Print `line` to standard output."""
    typer.secho(escape_control_characters(line), bold=bold or None, fg=color)


def print_stderr(line: str) -> None:
    """Print `line` to standard error."""
    typer.echo(escape_control_characters(line), err=True)


def print_json(value: Any) -> None:
    """Print `value` as JSON. Non-ASCII characters are escaped, including the 8-bit terminal controls."""
    text = msgspec.json.format(msgspec.json.encode(value), indent=2).decode()
    if not text.isascii() or "\x7f" in text:
        text = re.sub(r"[^\x00-\x7e]+", lambda match: json.dumps(match[0])[1:-1], text)
    typer.echo(text)


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], *, indent: int = 0, hide_empty: bool = False
) -> None:
    """Print aligned columns, with numbers right-aligned and `-` for None or empty text."""
    columns = [
        _format_column(header, values)
        for header, *values in zip(headers, *rows, strict=True)
        if not (hide_empty and values and values.count(None) + values.count("") == len(values))
    ]
    margin = " " * indent
    lines = map(str.rstrip, map("  ".join, zip(*columns, strict=True)))
    typer.secho(margin + next(lines), bold=True)
    for chunk in batched(lines, _LINES_PER_WRITE, strict=False):
        typer.echo(margin + f"\n{margin}".join(chunk))


def print_fields(fields: Mapping[str, object]) -> None:
    """Print a name and its value on each line, omitting empty values."""
    nonempty_fields = {name: value for name, value in fields.items() if value not in (None, "")}
    name_width = max(map(len, nonempty_fields), default=0)
    for name, value in nonempty_fields.items():
        print_line(f"  {name:{name_width}}  {_format_cell(value)}")


def format_inline(value: object) -> str:
    """Return the plain JSON `value` on one line, without brackets or quotes."""
    if isinstance(value, Mapping):
        return " ".join(f"{key}={format_inline(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(format_inline, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def format_amounts(resources: Mapping[str, int]) -> str:
    return " ".join(f"{name}={amount}" for name, amount in resources.items())


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def _format_column(header: object, values: Sequence[object]) -> list[str]:
    value_types = set(map(type, values))
    if value_types <= {str, type(None)}:
        # Most text columns of a large table have few distinct values.
        distinct_values = list(dict.fromkeys(values))
        if len(distinct_values) < len(values) // 2:
            header_cell, *distinct_cells = _format_column(header, distinct_values)
            cell_by_value = dict(zip(distinct_values, distinct_cells, strict=True))
            return [header_cell, *map(cell_by_value.__getitem__, values)]
    if value_types == {str}:
        cells = [str(header), *map(str, values)]
        # Such cells need no escapes, and each character is one column wide.
        if all(cells) and (text := "".join(cells)).isascii() and text.isprintable():
            return list(map(str.ljust, cells, repeat(min(max(map(len, cells)), MAX_COLUMN_WIDTH))))
    cells = [_format_cell(header), *map(_format_cell, values)]
    widths = [len(cell) if cell.isascii() else cell_len(cell) for cell in cells]
    column_width = min(max(widths), MAX_COLUMN_WIDTH)
    if value_types & {int, float}:
        return [" " * (column_width - width) + cell for cell, width in zip(cells, widths, strict=True)]
    return [cell + " " * (column_width - width) for cell, width in zip(cells, widths, strict=True)]


def _format_cell(value: object) -> str:
    if isinstance(value, str):
        return escape_control_characters(value) or "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:z,.2f}"
    return "-" if value is None else escape_control_characters(str(value))
