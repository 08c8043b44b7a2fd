"""Reads the worksheets of an Excel workbook as tables."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from datetime import date, time, timedelta
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import ZipFile

lazy import openpyxl
lazy from openpyxl.utils import range_boundaries

from steelyard.formats.table import (
    MAX_HEADER_SEARCH_ROWS,
    HeaderPredicate,
    NumberedRows,
    Table,
    build_table_from_rows,
    is_header_row,
)
from steelyard.formats.text import MAX_FILE_MIB
from steelyard.messages.errors import InvalidRequest

_MAX_CELLS = 20_000_000
# Filling a merged cell pads each of its rows, so only the first columns are filled.
_MAX_MERGED_COLUMNS = 64
_SUPPORTED_SUFFIXES = {".xlsx", ".xlsm"}
WORKBOOK_SUFFIXES = {*_SUPPORTED_SUFFIXES, ".xls", ".xlsb", ".ods", ".numbers"}
# openpyxl's streaming mode reports neither merged ranges nor formulas that have no saved result.
_MERGED_RANGE_PATTERN = re.compile(rb'mergeCell ref="([A-Z]{1,3}[0-9]{1,7}:[A-Z]{1,3}[0-9]{1,7})"')
_UNEVALUATED_FORMULA_PATTERN = re.compile(
    rb'<c r="[A-Z]+([0-9]{1,7})"(?![^<>]*t="str")[^<>]*><f>[^<]*</f>(?:<v ?/>|<v></v>)?</c>'
)


def read_workbook(path: Path, is_header: HeaderPredicate) -> dict[str, Table | None]:
    """Map each worksheet's title to its table, or to None if it is hidden or `is_header` accepts no row."""
    if path.suffix.lower() not in _SUPPORTED_SUFFIXES:
        raise InvalidRequest(f"a {path.suffix} workbook is not supported; save it as .xlsx or as CSV UTF-8")
    try:
        with ZipFile(path) as archive, warnings.catch_warnings(action="ignore"):
            if sum(member.file_size for member in archive.infolist()) > MAX_FILE_MIB * 2**20:
                raise InvalidRequest(f"larger than {MAX_FILE_MIB} MiB when decompressed")
            with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook:
                return {
                    worksheet.title: _read_worksheet(path, archive, worksheet, is_header)
                    for worksheet in workbook.worksheets
                }
    except InvalidRequest:
        raise
    except OSError as error:
        raise InvalidRequest(error.strerror or "not a valid .xlsx workbook") from None
    except Exception:  # openpyxl passes on whatever its ZIP and XML parsers raise.
        raise InvalidRequest("not a valid .xlsx workbook, or protected by a password") from None


def _read_worksheet(path: Path, archive: ZipFile, worksheet: Any, is_header: HeaderPredicate) -> Table | None:
    if worksheet.sheet_state != "visible":
        return None
    rows = _iter_rows(worksheet)
    for _, cells in islice(rows, MAX_HEADER_SEARCH_ROWS):
        headings = ["" if cell is None else " ".join(str(cell).split()) for cell in cells]
        if is_header_row(headings, is_header):
            xml = archive.read(worksheet._worksheet_path)
            body = list(_fill_merged_cells(rows, _MERGED_RANGE_PATTERN.findall(xml)))
            table = build_table_from_rows(path, headings, iter(body), "row", title=worksheet.title)
            for row_number in dict.fromkeys(_UNEVALUATED_FORMULA_PATTERN.findall(xml)):
                table.add_note("Formulas without a saved result are read as empty in", int(row_number))
            return table
    return None


def _iter_rows(worksheet: Any) -> NumberedRows:
    worksheet.reset_dimensions()  # Some writers store the wrong dimensions.
    cell_count = 0
    for row_number, cells in enumerate(worksheet.iter_rows(), 1):
        if (cell_count := cell_count + len(cells) + 1) > _MAX_CELLS:
            raise InvalidRequest(f"sheet {worksheet.title} has more than {_MAX_CELLS:,} cells")
        if cells:
            yield row_number, [_convert_cell(cell) for cell in cells]


def _convert_cell(cell: Any) -> Any:
    """Return the value of `cell`. A percentage, date or duration becomes text that includes its unit."""
    match value := cell.value:
        case int() | float() if "%" in re.sub(r'"[^"]*"|\\.', "", cell.number_format):
            return f"{(Decimal(str(value)) * 100).normalize():f}%"
        case float():
            return int(value) if value.is_integer() else value
        case date():
            return value.isoformat()
        case time():
            return f"{value.hour * 3600 + value.minute * 60 + value.second}s"
        case timedelta():
            return f"{value.total_seconds():.0f}s"
    return value


def _fill_merged_cells(rows: NumberedRows, ranges: list[bytes]) -> Iterator[tuple[int, list[Any]]]:
    """Repeat a vertically merged cell, such as a rack's name, in each row of its range."""
    ranges_by_first_row: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for reference in ranges:
        column, first_row, _, last_row = range_boundaries(reference.decode())
        ranges_by_first_row[first_row or 0].append(((column or 1) - 1, last_row or 0))
    active_ranges: dict[int, tuple[int, Any]] = {}
    for row_number, cells in rows:
        is_empty = all(cell is None for cell in cells)
        for index, (last_row, value) in active_ranges.items():
            if row_number <= last_row and not is_empty:
                cells += [None] * (index + 1 - len(cells))
                cells[index] = value
        for index, last_row in ranges_by_first_row.get(row_number, ()):
            if index < min(len(cells), _MAX_MERGED_COLUMNS):
                active_ranges[index] = last_row, cells[index]
        yield row_number, cells
