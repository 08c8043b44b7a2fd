"""Logging: JSON when piped, readable on a terminal, and never a password."""

import logging
import re
import sys
from typing import Any

import structlog
from structlog.typing import EventDict

_URL_PASSWORD_PATTERN = re.compile(r"(://[^:/@\s]*:)\S*@")
_QUERY_PASSWORD_PATTERN = re.compile(r"(password=)[^&\s]*")


def redact_passwords(text: str) -> str:
    """Return `text` with the password of every URL replaced by asterisks."""
    return _QUERY_PASSWORD_PATTERN.sub(r"\1***", _URL_PASSWORD_PATTERN.sub(r"\1***@", text))


def format_error(error: BaseException) -> str:
    """Return the type and message of `error` on one line, without passwords."""
    return redact_passwords(f"{type(error).__name__}: {error}")


def configure_logging() -> None:
    is_terminal = sys.stderr.isatty()
    processors: list[Any] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.format_exc_info,
        _redact_event_passwords,
        structlog.dev.ConsoleRenderer(repr_native_str=True, exception_formatter=structlog.dev.plain_traceback)
        if is_terminal
        else structlog.processors.JSONRenderer(),
    ]
    structlog.configure(
        processors=processors,
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=lambda *_: structlog.PrintLogger(sys.stderr),
    )
    handler = logging.StreamHandler()
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(processors=[_drop_private_keys, *processors]))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    # These log a traceback for every lost connection, which Steelyard reports in one line.
    for library in ("aiormq", "aio_pika"):
        logging.getLogger(library).setLevel(logging.CRITICAL)


def _redact_event_passwords(logger: Any, method: str, event: EventDict) -> EventDict:
    return {key: redact_passwords(value) if isinstance(value, str) else value for key, value in event.items()}


def _drop_private_keys(logger: Any, method: str, event: EventDict) -> EventDict:
    return {key: value for key, value in event.items() if not key.startswith("_")}
