"""Enforces `limits.JSON_DEPTH`. The decoders' own limit depends on the size of the C stack."""

from itertools import accumulate
from typing import Any

import msgspec

from steelyard.messages import limits

# As signed bytes, an opening bracket becomes +1 and a closing bracket -1.
_BRACKET_TO_DELTA = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_IGNORED_BYTES = bytes(byte for byte in range(256) if byte not in b'[{]}"')


class JsonDepthError(msgspec.DecodeError):
    """The document has more than `limits.JSON_DEPTH` levels of arrays and objects."""


def check_json_depth(document: bytes | str) -> None:
    """Raise JsonDepthError if `document` exceeds the depth limit. Its syntax is not validated."""
    if len(document) <= limits.JSON_DEPTH:
        return
    if isinstance(document, str):
        document = document.encode(errors="replace")
    if _count_up_to_limit(document, b"[") + _count_up_to_limit(document, b"{") <= limits.JSON_DEPTH:
        return
    if b"\\" in document:
        document = document.replace(b"\\\\", b"").replace(b'\\"', b"")
    # Removing two adjacent quotes moves no bracket into or out of a string.
    deltas = document.translate(_BRACKET_TO_DELTA, _IGNORED_BYTES).replace(b'""', b"")
    if b'"' in deltas:
        deltas = b"".join(deltas.split(b'"')[::2])
    if max(accumulate(memoryview(deltas).cast("b")), default=0) > limits.JSON_DEPTH:
        raise JsonDepthError(f"the JSON is nested too deeply: the limit is {limits.JSON_DEPTH} levels")


def _count_up_to_limit(document: bytes, byte: bytes) -> int:
    """`replace` searches with memchr and stops early, so it is many times faster than `count`."""
    return len(document) - len(document.replace(byte, b"", limits.JSON_DEPTH + 1))


def decode_json(document: bytes | str, result_type: Any = Any) -> Any:
    """Decode `document` as `result_type`. Raises msgspec.DecodeError, or its subclass JsonDepthError."""
    check_json_depth(document)
    return msgspec.json.decode(document, type=result_type)
