"""Parses CSV with any common separator, and the bordered tables that command line clients print."""

import csv
import io
import re
from collections.abc import Iterable
from itertools import chain, islice, zip_longest
from pathlib import Path

from steelyard.formats.columns import to_column_key
from steelyard.formats.table import (
    MAX_HEADER_SEARCH_ROWS,
    HeaderPredicate,
    NumberedRows,
    Table,
    build_table_from_rows,
    is_header_row,
)
from steelyard.messages.errors import InvalidRequest

_SEPARATORS = ",;\t|"
_END_SENTINEL = "\0"
# One cell lists all the hosts of an aggregate.
_MAX_CELL_LENGTH = 4 * 2**20
_BORDER_PATTERN = re.compile(r"\s*\+(?:-+\+)+\s*")
# The first column of the OpenStack client's tables, which it wraps to the width of the terminal.
_WRAPPABLE_FIRST_KEYS = {"id", "uuid", "resourceclass", "field"}
# Every record has a value in each of these, so a line that lacks one continues the line above.
_REQUIRED_KEYS = {
    *_WRAPPABLE_FIRST_KEYS,
    "status",
    "state",
    "ram",
    "total",
    "generation",
    "policy",
    "policies",
}


def parse_table(path: Path, text: str, is_header: HeaderPredicate) -> Table | None:
    """Return the table below the first line of `text` that `is_header` accepts, or None."""
    csv.field_size_limit(_MAX_CELL_LENGTH)
    lines = io.StringIO(text)
    for line_number, line in enumerate(islice(lines, MAX_HEADER_SEARCH_ROWS), 1):
        if _BORDER_PATTERN.fullmatch(line) and (
            table := _parse_client_table(path, text, line_number, is_header)
        ):
            return table
        for separator in sorted(_SEPARATORS, key=line.count, reverse=True):
            cells = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])
            if is_header_row(cells, is_header):
                rows = _iter_csv_rows(lines, separator, line_number)
                return build_table_from_rows(path, [cell.strip() for cell in cells], rows, "line", separator)
    return None


def _iter_csv_rows(lines: Iterable[str], separator: str, header_line_number: int) -> NumberedRows:
    reader = csv.reader(chain(lines, [_END_SENTINEL]), delimiter=separator, skipinitialspace=True)
    line_number = header_line_number + 1
    try:
        for cells in reader:
            if cells == [_END_SENTINEL]:
                return
            if cells and cells[-1].endswith(_END_SENTINEL):
                raise InvalidRequest(f"line {line_number}: unterminated quote")
            yield line_number, cells
            line_number = header_line_number + reader.line_num + 1
    except csv.Error as error:
        raise InvalidRequest(f"line {line_number}: not valid CSV: {error}") from None


def _parse_client_table(
    path: Path, text: str, border_number: int, is_header: HeaderPredicate
) -> Table | None:
    """Parse the OpenStack client's table below the border at `border_number`, rejoining wrapped cells."""
    numbered_lines = islice(enumerate(io.StringIO(text), 1), border_number, None)
    header_lines = []
    for _, line in numbered_lines:
        if not line.lstrip().startswith("|"):
            break
        header_lines.append(_split_line(line))
    headings = _join_lines(header_lines)
    keys = [to_column_key(heading) for heading in headings]
    if not (keys and keys[0] in _WRAPPABLE_FIRST_KEYS and is_header_row(headings, is_header)):
        return None
    required_indices = [index for index, key in enumerate(keys) if key in _REQUIRED_KEYS]
    records: list[tuple[int, list[list[str]]]] = []
    for line_number, line in numbered_lines:
        if line.lstrip().startswith("|"):
            cells = _split_line(line)
            if len(cells) != len(headings):
                raise InvalidRequest(
                    f"line {line_number} has {len(cells)} cells and the header has {len(headings)}; if the "
                    "table is wrapped or truncated, export it with `-f json`"
                )
            if not records or all(cells[index].strip() for index in required_indices):
                records.append((line_number, []))
            records[-1][1].append(cells)
    rows = ((line_number, _join_lines(lines)) for line_number, lines in records)
    table = build_table_from_rows(path, headings, rows, "line", "|")
    for line_number, lines in records:
        if len(lines) > 1:
            table.add_note("The table is wrapped, which `-f json` avoids. Rejoined the cells of", line_number)
    return table


def _split_line(line: str) -> list[str]:
    return line.strip().removeprefix("|").removesuffix("|").split("|")


def _join_lines(lines: list[list[str]]) -> list[str]:
    return [
        "".join(map(_unwrap_fragment, fragments)).strip() for fragments in zip_longest(*lines, fillvalue="")
    ]


def _unwrap_fragment(padded_text: str) -> str:
    """Restore the space at which a cell was wrapped, unless it was wrapped at a hyphen or within a word."""
    text = padded_text.strip()
    is_within_word = len(text) >= len(padded_text) - 2 and not text.endswith(",")
    return text if is_within_word or text.endswith("-") else f"{text} "
