"""Parses JSON into builtin types, and rejects duplicate keys."""

import json
import re
from collections import Counter
from typing import Any

import msgspec

from steelyard.formats.text import prefix_errors
from steelyard.messages.errors import InvalidRequest
from steelyard.messages.json_depth import JsonDepthError, decode_json

# The prefixes of invalid text, and what to do about it.
_SYNTAX_HINTS = {
    ("`",): "remove the Markdown code fence",
    ("//", "/*", "#"): "JSON has no comments",
    ("NaN", "Inf", "-In"): "JSON has no NaN or Infinity",
}


def has_json_prefix(text: str) -> bool:
    return re.match(r'\s*(\{\s*["}]|\[\s*[]["{])', text) is not None


def load_json(text: str) -> Any:
    try:
        value = decode_json(text)
        # A duplicate key lowers the quote count after re-encoding, so most files skip the slow second parse.
        if msgspec.json.encode(value).count(b'"') != text.count('"') or "\\u0022" in text:
            json.loads(text, object_pairs_hook=_reject_duplicate_keys)
    except JsonDepthError as error:
        raise InvalidRequest(str(error)) from None
    except msgspec.DecodeError as error:
        raise InvalidRequest(_format_decode_error(str(error), text)) from None
    return value


def load_json_documents(text: str) -> list[Any]:
    """Parse one JSON document, or several that are concatenated, as by a shell loop."""
    try:
        return [load_json(text)]
    except InvalidRequest as error:
        if (
            not str(error).endswith("trailing characters")
            or len(parts := re.split(r"(?<=[]}])\s*\n(?=[\[{])|(?<=\})(?=\{\")", text)) == 1
        ):
            raise
    documents = []
    for index, part in enumerate(parts, 1):
        with prefix_errors(f"document {index}"):
            documents.append(load_json(part))
    return documents


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> None:
    if len(dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise InvalidRequest(f"duplicate key {key[:80]!r} in an object")


def _format_decode_error(error: str, text: str) -> str:
    match = re.fullmatch(r"(?:JSON is malformed: )?(.*) \(byte (\d+)\)", error)
    if match is None:
        return f"not valid JSON: {error}"
    line_number = text.encode().count(b"\n", 0, int(match[2])) + 1
    invalid_text = text.encode()[int(match[2]) : int(match[2]) + 3].decode(errors="ignore")
    hint = next(
        (f"; {hint}" for prefix, hint in _SYNTAX_HINTS.items() if invalid_text.startswith(prefix)), ""
    )
    return f"line {line_number}: not valid JSON: {match[1]}{hint}"
