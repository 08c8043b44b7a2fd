"""A table of rows with named columns, from JSON, delimited text or a workbook."""

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from steelyard.formats.columns import ATTRIBUTE_ALIASES, find_amount_columns, to_column_key
from steelyard.formats.numbers import FULLWIDTH_TABLE, parse_number
from steelyard.formats.text import format_name_list
from steelyard.messages import limits
from steelyard.messages.errors import InvalidRequest

# Receives the column keys of a row, and returns a true value if the row is a header.
HeaderPredicate = Callable[[Collection[str]], object]
NumberedRows = Iterator[tuple[int, list[Any]]]

MAX_HEADER_SEARCH_ROWS = 50
SUMMARY_NOTE = "Skipped as a summary row"
SUMMARY_LABEL_PATTERN = re.compile(
    r"((sub|grand)\W?)?(totals?|sum|average|avg|mean|median|all hosts)([\s:(].*)?|.*\s(sub)?totals?:?"
    r"|[0-9]+ (hosts|nodes|servers|rows)",
    re.IGNORECASE | re.DOTALL,
)
_BOOLEAN_VALUES = dict.fromkeys(("yes", "y", "true", "1", "on"), True) | dict.fromkeys(
    ("no", "n", "false", "0", "off"), False
)
_UNIT_PATTERN = re.compile("[mgt]i?b|%|seconds|minutes|hours|days", re.IGNORECASE)
_NULL_VALUES = {"", "-", "none", "null", "n/a"}
# Characters that pasting from a web page adds to a cell.
_INVISIBLE_CHARACTER_TABLE = str.maketrans("\u00a0\u202f", "  ", "\u200b\u2060\ufeff")
_DIVIDER_CHARACTERS = "-+=:` \t\u00a0"
# No value of these columns begins with `#`, so there it marks a row that is commented out.
_IDENTIFIER_KEYS = {
    "id",
    "uuid",
    "resourceclass",
    "hypervisorhostname",
    *(
        key
        for name in ("name", "instance", "at", "lifetime", "count", "flavor")
        for key in ATTRIBUTE_ALIASES[name]
    ),
}


@lru_cache(maxsize=2**16)  # Most cells of a long list repeat.
def _normalize_cell(text: str) -> str | None:
    text = (text if text.isascii() else text.translate(_INVISIBLE_CHARACTER_TABLE)).strip()
    return None if text.lower() in _NULL_VALUES else text


@dataclass
class Table:
    """`headings` maps column keys to headings. `records` yields (position, cells by heading).

    `separator` is that of delimited text, and `title` is the name of a worksheet.
    """

    path: Path
    headings_by_key: dict[str, list[str]]
    records: Iterator[tuple[int, dict[str, Any]]]
    position_name: str = "item"
    separator: str | None = None
    title: str = ""
    _positions_by_note: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def __post_init__(self) -> None:
        self.headings = {key: headings[0] for key, headings in self.headings_by_key.items()}

    def __iter__(self) -> Iterator[Row]:
        return (Row(self, position, cells) for position, cells in self.records)

    def add_note(self, note: str, position: int) -> None:
        self._positions_by_note[note].append(f"{self.position_name} {position}")

    def format_notes(self) -> list[str]:
        """Describe the rows read so far that were skipped or may have been misread."""
        source = f"{self.path.name}, sheet {self.title}" if self.title else self.path.name
        return [
            f"{source}: {note}: {format_name_list(positions)}."
            for note, positions in self._positions_by_note.items()
        ]

    def require_unique_columns(self, keys: Iterable[str]) -> None:
        for key in keys:
            if len(headings := self.headings_by_key.get(key, [])) > 1:
                raise InvalidRequest(
                    f"two columns have one name: {headings[0][:60]!r} and {headings[1][:60]!r}"
                )

    def require_columns(self, *headings: str, hint: str) -> None:
        for heading in headings:
            if to_column_key(heading) not in self.headings:
                raise InvalidRequest(f"there is no {heading} column; {hint}")


@dataclass(slots=True)
class Row:
    """Cells are accessed by column key. A missing column is treated as empty."""

    table: Table
    position: int
    cells: dict[str, Any]

    def get_cell(self, key: str) -> Any:
        return self.cells.get(self.table.headings.get(key, ""))

    def get_text(self, key: str) -> str | None:
        value = self.cells.get(self.table.headings.get(key, ""))
        return None if value is None else _normalize_cell(str(value))

    def require_text(self, key: str) -> str:
        if (text := self.get_text(key)) is None:
            raise self.build_error(key, "is empty")
        return text

    def get_number(
        self,
        key: str,
        *,
        integer_only: bool = False,
        expect_thousands: bool = False,
        digits: str | None = None,
    ) -> Decimal | None:
        """Parse the cell in column `key`, or `digits` if the caller has stripped a unit from it.

        With `expect_thousands`, in a comma-separated file, `1,800` is parsed as 1800.
        """
        if (text := digits or self.get_text(key)) is None:
            return None
        try:
            if type(self.get_cell(key)) is float and not integer_only:
                number = Decimal(text)  # A typed number has no thousands separator.
            else:
                number = parse_number(
                    text,
                    integer_only=integer_only,
                    comma_is_thousands_separator=expect_thousands and self.table.separator == ",",
                )
        except ValueError as error:
            raise self.build_error(key, str(error)) from None
        if not 0 <= number <= limits.AMOUNT:
            raise self.build_error(key, f"is not between 0 and {limits.AMOUNT:,}")
        return number

    def get_int(self, key: str, default: int | None = None) -> int:
        """Parse the cell in column `key` as an integer. An empty cell is an error without a `default`."""
        if type(value := self.get_cell(key)) is int and 0 <= value <= limits.AMOUNT:
            return value
        number = self.get_number(key, integer_only=True, expect_thousands=True)
        if number is None and default is None:
            raise self.build_error(key, "is empty")
        return int((default or 0) if number is None else number)

    def get_used_amount(self, key: str) -> int:
        """Return 0 if column `key` is missing. An empty cell is an error: it does not mean an idle host."""
        return self.get_int(key) if key in self.table.headings else 0

    def get_choice(self, key: str, choices: dict[str, Any]) -> Any:
        if (text := self.get_text(key)) is None:
            return None
        if (name := text.translate(FULLWIDTH_TABLE).lower().removesuffix(".")) not in choices:
            raise self.build_error(key, f"is not one of {', '.join(choices)}")
        return choices[name]

    def get_boolean(self, key: str) -> bool | None:
        return None if self.get_text(key) is None else bool(self.get_choice(key, _BOOLEAN_VALUES))

    def get_list(self, key: str) -> list[str]:
        """Parse the cell in column `key` as a list: a Python literal, or `a, b`."""
        value = self._parse_collection(key, list, lambda text: re.findall(r"[^\s,;|]+", text))
        return [str(name).strip() for name in value]

    def get_mapping(self, key: str) -> dict[str, str]:
        """Parse the cell in column `key` as a mapping: a Python literal, or `a='1', b='2'`."""
        value = self._parse_collection(
            key, dict, lambda text: dict(re.findall(r"(?:^|, )([^=,]+)='([^']*)'", text)) or None
        )
        return {str(name).strip(): str(setting).strip() for name, setting in value.items()}

    def _parse_collection(
        self, key: str, collection_type: type, parse_plain_text: Callable[[str], Any]
    ) -> Any:
        if isinstance(value := self.get_cell(key), collection_type):
            return value
        if (text := self.get_text(key)) is None:
            return collection_type()
        try:
            value = ast.literal_eval(text) if text[0] in "[{" else parse_plain_text(text)
        except ValueError, SyntaxError, TypeError, MemoryError, RecursionError:
            value = None
        if not isinstance(value, collection_type):
            raise self.build_error(key, f"is not a {'list' if collection_type is list else 'mapping'}")
        return value

    def build_error(self, key: str, message: str) -> InvalidRequest:
        location = f"{self.table.position_name} {self.position}"
        quoted_value = f" {text[:60]!r}" if (text := self.get_text(key)) else ""
        return InvalidRequest(f"{location}: {self.table.headings.get(key, key)}{quoted_value} {message}")


def build_table_from_objects(path: Path, objects: list[Any]) -> Table:
    if not all(type(item) is dict for item in objects):
        raise InvalidRequest("expected a list of objects, as `openstack ... list -f json` prints")
    return Table(path, _index_headings(sorted(set().union(*objects))), enumerate(objects, 1))


def build_table_from_rows(
    path: Path,
    headings: list[str],
    rows: NumberedRows,
    position_name: str,
    separator: str | None = None,
    title: str = "",
) -> Table:
    """Build the table of the `rows` below the header `headings`. The first row may give their units."""
    if first_row := next(rows, None):
        units = [_normalize_cell(str(cell or "").strip(" ()[]")) or "" for cell in first_row[1]]
        if any(units) and all(map(_UNIT_PATTERN.fullmatch, filter(None, units))):
            headings = [_append_unit(*pair) for pair in zip_longest(headings, units, fillvalue="")]
        else:
            rows = chain([first_row], rows)

    def iter_records() -> Iterator[tuple[int, dict[str, Any]]]:
        column_count = max(index for index, heading in enumerate(headings, 1) if heading)
        # The empty key stands for a missing column, so a column without a heading needs another.
        keys = [heading or " " for heading in headings]
        for position, cells in rows:
            texts = ["" if cell is None else str(cell).strip() for cell in cells]
            if not _is_data_row(table, position, texts, headings[:column_count]):
                continue
            if separator and any(texts[column_count:]):
                raise InvalidRequest(
                    f"line {position} has more cells than the header; quote values that contain {separator!r}"
                )
            yield position, dict(zip(keys, cells, strict=False))

    table = Table(path, _index_headings(headings), iter_records(), position_name, separator, title)
    return table


def _append_unit(heading: str, unit: str) -> str:
    has_unit = not (heading and unit) or to_column_key(heading).endswith(to_column_key(unit))
    return heading if has_unit else f"{heading} ({unit})"


def is_header_row(cells: list[str], is_header: HeaderPredicate) -> bool:
    return bool(is_header({to_column_key(cell) for cell in cells} - {""}))


def _is_data_row(table: Table, position: int, texts: list[str], headings: list[str]) -> bool:
    """Return False for an empty row, a divider, a repeated header, a comment or a summary row."""
    values = [text for text in texts if text]
    if not "".join(values).strip(_DIVIDER_CHARACTERS) or texts[: len(headings)] == headings:
        return False
    if SUMMARY_LABEL_PATTERN.fullmatch(values[0]) and not any(value[0].isalpha() for value in values[1:]):
        table.add_note(SUMMARY_NOTE, position)
        return False
    # Spreadsheets write errors as #N/A or #REF!, and `#12` is a number.
    if not re.match(r"#(?![0-9]+$|N/A$|[A-Z/0]+[!?]$)", values[0]):
        return True
    if len(values) == 1:
        return False
    heading = headings[min(texts.index(values[0]), len(headings) - 1)]
    key = to_column_key(heading.partition("(")[0])
    is_comment = bool(
        re.match(r"#($|[\s#])", values[0])
        or (table.separator and len(texts) < len(headings))
        or key in _IDENTIFIER_KEYS
        or find_amount_columns([key])
    )
    table.add_note(
        "Skipped as a comment" if is_comment else "Read as data, although it begins with #", position
    )
    return not is_comment


def _index_headings(headings: list[str]) -> dict[str, list[str]]:
    """Group `headings` by key. Beside `Hosts`, the key of `# Hosts` is `numberhosts`."""
    headings_by_key: dict[str, list[str]] = defaultdict(list)
    plain_keys = {to_column_key(heading) for heading in headings if "#" not in heading}
    for heading in headings:
        if key := to_column_key(heading):
            headings_by_key[f"number{key}" if "#" in heading and key in plain_keys else key].append(heading)
    return headings_by_key
