"""Encodes and decodes a record: a version token, then JSON."""

from collections.abc import Callable
from typing import Any, Final, TypeForm

import msgspec

# A version token is unique, and starts with a tag of the store epoch in which it was written.
EPOCH_TAG_LENGTH: Final = 6
TOKEN_LENGTH: Final = 20

encode_json: Final[Callable[[Any], bytes]] = msgspec.json.Encoder().encode


class RecordType[T]:
    """A type of record. A key is the type's one-character prefix followed by a name."""

    def __init__(self, prefix: str, struct: TypeForm[T], default_suffix: str = "]") -> None:
        """`default_suffix` is how the JSON ends if its last fields have their defaults. It is not stored."""
        self.prefix, self._default_suffix = prefix, default_suffix
        self._decode: Callable[[str], T] = msgspec.json.Decoder(struct).decode

    def encode_record(self, token: str, record: T) -> str:
        text = encode_json(record).decode()
        if text.endswith(self._default_suffix):
            return f"{token}{text[: -len(self._default_suffix)]}]"
        return token + text

    def decode_record(self, text: str) -> T:
        return self._decode(text[TOKEN_LENGTH:])
