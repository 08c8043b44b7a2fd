"""Saves edits to a fleet file atomically, preserving its format and header comments."""

import fcntl
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from steelyard.formats.fleet_file import dump_yaml, read_document
from steelyard.formats.json import has_json_prefix
from steelyard.formats.text import read_text
from steelyard.messages.admin import HostView
from steelyard.messages.base import normalize_host_name
from steelyard.messages.errors import Conflict, InvalidRequest
from steelyard.util.files import replace_file

_HEADER_COMMENTS = re.compile(r"(?:[ \t]*(?:#.*)?\n)*")


@contextmanager
def edit_fleet_file(path: Path, *, drop_comments: bool) -> Iterator[dict[str, Any]]:
    """Yield the document in `path`, and save it if the block succeeds.

    Raises InvalidRequest if that would lose comments, unless `drop_comments` is set.
    """
    original_bytes, document, text = path.read_bytes(), read_document(path), read_text(path)
    header_comments = next(_HEADER_COMMENTS.finditer(text))[0]
    if not drop_comments and _has_comments(text[len(header_comments) :]):
        raise InvalidRequest(
            f"saving {path} would lose the comments below its opening lines: "
            "edit it manually, or pass --drop-comments"
        )
    yield document
    if has_json_prefix(text):
        new_text = json.dumps(document, indent=2) + "\n"
    else:
        new_text = header_comments + dump_yaml(document)
    _replace_if_unchanged(path, original_bytes, new_text)


def copy_host_settings(document: dict[str, Any], hosts: Iterable[HostView]) -> None:
    """Write the fields that `set_host` changes from `hosts` into their entries in `document`."""
    hosts_by_key = {normalize_host_name(host.name): host for host in hosts}
    for host_entry in document.get("hosts", ()):
        if host := hosts_by_key.get(normalize_host_name(host_entry["name"])):
            host_entry["enabled"] = host.enabled
            for field, value in (("reason", host.reason), ("disabled_devices", list(host.disabled_devices))):
                if value:
                    host_entry[field] = value
                else:
                    host_entry.pop(field, None)


def _has_comments(text: str) -> bool:
    """Return whether the YAML `text` has a `#` outside every scalar."""
    if "#" not in text:
        return False
    scalars = (
        token.value for token in yaml.scan(text, yaml.CSafeLoader) if isinstance(token, yaml.ScalarToken)
    )
    return text.count("#") > sum(value.count("#") for value in scalars)


def _replace_if_unchanged(fleet_path: Path, original_bytes: bytes, text: str) -> None:
    resolved_path = fleet_path.resolve()
    with resolved_path.open("r+b") as locked_file:
        fcntl.flock(locked_file, fcntl.LOCK_EX)
        if resolved_path.read_bytes() != original_bytes:
            raise Conflict(f"{fleet_path} changed meanwhile, so nothing was saved: retry the command")
        replace_file(resolved_path, text.encode(), resolved_path.stat().st_mode)
