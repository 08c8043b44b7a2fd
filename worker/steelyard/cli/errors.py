"""Converts errors to a one-line message and an exit code."""

from collections.abc import Iterator
from contextlib import contextmanager

import typer

from steelyard.cli.output import escape_control_characters, print_json, print_stderr
from steelyard.messages.errors import Error, InvalidRequest

# Bad input shares 2 with the parser's own usage errors. Anything not listed exits with 1.
EXIT_CODES = {
    "InvalidRequest": 2,
    "NoValidHost": 3,
    "Unavailable": 4,
    "Conflict": 5,
    "NotFound": 6,
    "Forbidden": 7,
    "QuotaExceeded": 8,
}

# The key in the context's `meta` under which --json is recorded.
JSON_OUTPUT_KEY = "steelyard.json"


@contextmanager
def handle_errors(ctx: typer.Context) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise _report_error(ctx, error) from None
    except typer.TyperException as usage_error:
        # The parser quotes its arguments, which may contain untrusted names.
        usage_error.message = "\n".join(map(escape_control_characters, usage_error.message.split("\n")))
        raise
    except OSError as error:
        if error.filename is None:
            raise
        raise _report_error(ctx, InvalidRequest(f"{error.filename}: {error.strerror}")) from None


def _report_error(ctx: typer.Context, error: Error) -> typer.Exit:
    if ctx.meta.get(JSON_OUTPUT_KEY):
        print_json({"error": {"code": error.code, "message": str(error), "data": error.data}})
    else:
        print_stderr(f"Error: {error}")
    return typer.Exit(EXIT_CODES.get(error.type, 1))
