"""The Redis ACL."""

import hashlib
import re

from steelyard.store.connection import REQUIRED_COMMANDS

USER = "steelyard"
ADMIN = "admin"
PREFIX = "steelyard"


def build_acl_file(password: str, admin_password: str, prefix: str = PREFIX) -> str:
    """For Redis's `aclfile`: no anonymous access, an administrator, and Steelyard on its own keys."""
    key_pattern = re.sub(r"([*?\[\]\\])", r"\\\1", prefix) + ":*"
    commands = " ".join(f"+{command}" for command in REQUIRED_COMMANDS)
    return (
        "user default off\n"
        f"user {ADMIN} on #{_hash_password(admin_password)} ~* &* +@all\n"
        f"user {USER} on #{_hash_password(password)} ~{key_pattern} resetchannels -@all {commands}\n"
    )


def _hash_password(password: str) -> str:
    return hashlib.sha256(password.encode()).hexdigest()
