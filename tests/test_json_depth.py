"""The JSON depth limit is exact, and ignores brackets inside strings."""

import json
from typing import Any

import pytest
from hypothesis import given
from hypothesis import strategies as st

from steelyard.formats.json import load_json
from steelyard.messages.codec import decode_message
from steelyard.messages.errors import InvalidRequest
from steelyard.messages.json_depth import JsonDepthError, check_json_depth
from steelyard.messages.limits import JSON_DEPTH
from steelyard.store.backup import read_backup


def build_document(depth: int, text: str = "") -> str:
    """Return `depth` levels of alternating objects and arrays, with the string `text` at each level."""
    document = literal = json.dumps(text)
    for level in range(depth):
        document = f"[{literal},{document}]" if level % 2 else f"{{{literal}:{document}}}"
    return document


@given(st.text(alphabet='[]{}"\\é\n', max_size=8))
def test_limit_is_exact_for_any_string_content(text):
    check_json_depth(build_document(JSON_DEPTH, text))
    with pytest.raises(JsonDepthError):
        check_json_depth(build_document(JSON_DEPTH + 1, text))


def test_wide_document_is_accepted():
    check_json_depth(json.dumps([{"items": []}] * 10_000))


@pytest.mark.parametrize("parse_json", [load_json, lambda text: decode_message(text.encode(), Any)])
def test_decoders_enforce_the_limit(parse_json):
    assert parse_json(build_document(JSON_DEPTH))
    for document in (build_document(JSON_DEPTH + 1), "[" * 100_000):
        with pytest.raises(InvalidRequest, match=f"the limit is {JSON_DEPTH} levels"):
            parse_json(document)


def test_backup_reader_enforces_the_limit(tmp_path):
    path = tmp_path / "deep.backup"
    path.write_text(build_document(JSON_DEPTH + 1))
    with pytest.raises(InvalidRequest, match="nested too deeply"):
        read_backup(path)
