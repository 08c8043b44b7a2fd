"""Random passwords, kept in a file so that regenerating the users changes none of them."""

import secrets
from collections.abc import Iterable
from pathlib import Path

import msgspec

from steelyard.messages.codec import decode_message, encode_message
from steelyard.util.files import replace_file


def get_or_create_passwords(users: Iterable[str], path: Path) -> dict[str, str]:
    """Look each user up in the JSON file at `path`, adding those that it lacks."""
    stored_passwords = decode_message(path.read_bytes(), dict[str, str]) if path.exists() else {}
    # Hex needs no quoting in a URL or a shell.
    requested_passwords = {user: stored_passwords.get(user) or secrets.token_hex(24) for user in users}
    write_private_file(
        path, msgspec.json.format(encode_message(stored_passwords | requested_passwords)).decode() + "\n"
    )
    return requested_passwords


def write_private_file(path: Path, text: str) -> None:
    """Replace the file atomically, with one that only its owner can read."""
    replace_file(path, text.encode())
