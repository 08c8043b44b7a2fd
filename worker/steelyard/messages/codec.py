"""Turns JSON or plain values into structs, with errors that name the field."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

import msgspec
lazy from msgspec import inspect

from steelyard.messages.errors import InvalidRequest
from steelyard.messages.json_depth import JsonDepthError, check_json_depth
from steelyard.messages.suggestions import format_suggestions

_ERROR_PATH_PATTERN = re.compile(r" - at (`key` in )?`\$(.*)`$", re.DOTALL)
_PATH_SEGMENT_PATTERN = re.compile(r"\.(\w+)|\[(\d+)\]|\[\.\.\.\]")
_UNKNOWN_FIELD_PATTERN = re.compile(r"Object contains unknown field `(.{1,80})`")


@cache
def _get_type_info(result_type: type) -> inspect.Type:
    return inspect.type_info(result_type)


@cache
def _get_decoder[T](result_type: type[T]) -> msgspec.json.Decoder[T]:
    return msgspec.json.Decoder(result_type)


def decode_message[T](json: bytes | msgspec.Raw, result_type: type[T]) -> T:
    """Parse JSON as `result_type`, or raise InvalidRequest.

    The depth of a Raw is not checked: it is a slice of a document that was checked when it was decoded.
    """
    try:
        if not isinstance(json, msgspec.Raw):
            check_json_depth(json)
        return _get_decoder(result_type).decode(json)  # type: ignore[arg-type, no-any-return]
    except msgspec.ValidationError as error:
        raise InvalidRequest(_format_validation_error(str(error), json, result_type)) from None
    except JsonDepthError as error:
        raise InvalidRequest(str(error)) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidRequest(f"not valid JSON: {error}") from None


def convert_value[T](value: Any, result_type: type[T]) -> T:
    """Convert plain values to `result_type`, or raise InvalidRequest."""
    try:
        return msgspec.convert(value, result_type)
    except msgspec.ValidationError as error:
        raise InvalidRequest(
            _format_validation_error(str(error), encode_message(value), result_type)
        ) from None


def encode_message(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InvalidRequest(f"cannot be written as JSON: {error}") from None


def _format_validation_error(error: str, json: bytes | msgspec.Raw, result_type: type) -> str:
    """Put the path first, and fill in the mapping keys that msgspec leaves out of it."""
    match = _ERROR_PATH_PATTERN.search(error)
    if match is None:
        return error[:500] + _format_choices(error, "", result_type)
    message, path = error[: match.start()][:500], match[2] + ("[...]" if match[1] else "")
    message += _format_choices(message, path, result_type)
    if "[...]" in path:
        try:
            path = _resolve_path_keys(path, msgspec.json.decode(json), result_type, error)
        except msgspec.DecodeError, RecursionError, UnicodeError, LookupError, TypeError, AttributeError:
            path = path.replace("[...]", "")
    if "[A-Z0-9_]" in message:
        message = "a resource class is written in capitals, digits and underscores, such as MEMORY_MB"
    return f"{path.removeprefix('.')}: {message}"


def _format_choices(message: str, path: str, result_type: type) -> str:
    """Return a suffix with the valid values or similar field names, if `message` rejects one at `path`."""
    unknown_field = _UNKNOWN_FIELD_PATTERN.match(message)
    if not (unknown_field or message.startswith("Invalid enum value")):
        return ""
    for node in _iter_types_at(_get_type_info(result_type), list(_PATH_SEGMENT_PATTERN.finditer(path))):
        if unknown_field and isinstance(node, inspect.StructType):
            return "; " + format_suggestions(unknown_field[1], [field.encode_name for field in node.fields])
        if isinstance(node, inspect.LiteralType):
            return f"; expected one of {', '.join(map(str, node.values))}"
    return ""


def _iter_types_at(node: inspect.Type, segments: list[re.Match[str]]) -> Iterator[inspect.Type]:
    """Yield the types that a value may have at the path of `segments` below `node`."""
    match node:
        case inspect.Metadata():
            yield from _iter_types_at(node.type, segments)
        case inspect.UnionType():
            for member in node.types:
                yield from _iter_types_at(member, segments)
        case _ if not segments:
            yield node
        case inspect.StructType():
            for field in node.fields:
                if field.encode_name == segments[0][1]:
                    yield from _iter_types_at(field.type, segments[1:])
        case inspect.CollectionType():
            yield from _iter_types_at(node.item_type, segments[1:])
        case inspect.DictType():
            yield from _iter_types_at(node.value_type, segments[1:])


def _resolve_path_keys(path: str, document: Any, result_type: type, error: str) -> str:
    """Halve each mapping on the path until only the entry that causes `error` is left."""
    node, resolved_path = document, ""
    for segment in _PATH_SEGMENT_PATTERN.finditer(path):
        if segment[1] or segment[2]:
            node, resolved_path = node[segment[1] or int(segment[2])], resolved_path + segment[0]
            continue
        items = list(node.items())
        while len(items) > 1:
            midpoint = len(items) // 2
            node.clear()
            node.update(items[:midpoint])
            items = items[:midpoint] if _fails_with_error(error, document, result_type) else items[midpoint:]
        node.clear()
        node.update(items)
        resolved_path += f".{items[0][0][:80]}"
        node = items[0][1]
    return resolved_path


def _fails_with_error(error: str, document: Any, result_type: type) -> bool:
    try:
        msgspec.convert(document, result_type)
    except msgspec.ValidationError as actual_error:
        return str(actual_error) == error
    return False
