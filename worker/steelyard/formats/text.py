"""Reads text files, and adds the file's path to errors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from steelyard.messages.errors import InvalidRequest

MAX_FILE_MIB = 512
# Only a malformed name, such as a whole line of a file, is longer.
_MAX_NAME_LENGTH = 255


@contextmanager
def prefix_errors(location: object) -> Iterator[None]:
    """Prefix the message of any InvalidRequest raised in the block with `location`."""
    try:
        yield
    except InvalidRequest as error:
        raise InvalidRequest(f"{location}: {error}") from None


def read_text(path: Path) -> str:
    """Return the content of the UTF-8 file at `path`, with line endings normalized to `\\n`."""
    max_bytes = MAX_FILE_MIB * 2**20
    try:
        size = path.stat().st_size
        with path.open(encoding="utf-8-sig") as file:
            # A pipe reports a size of 0.
            text = "" if size > max_bytes else file.read(size or max_bytes + 1)
    except OSError as error:
        raise InvalidRequest(error.strerror or "cannot be read") from None
    except UnicodeError:
        raise InvalidRequest("not UTF-8 text; save it as UTF-8 (in a spreadsheet, as CSV UTF-8)") from None
    if max(size, len(text)) > max_bytes:
        raise InvalidRequest(f"larger than {MAX_FILE_MIB} MiB")
    if "\0" in text:
        raise InvalidRequest("contains NUL bytes, as UTF-16 and binary files do; save it as UTF-8")
    return text


def format_name_list(names: Sequence[str], max_count: int = 5) -> str:
    """Join the first `max_count` of `names`, and count the rest."""
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(name[:_MAX_NAME_LENGTH] for name in names[:max_count]) + suffix
