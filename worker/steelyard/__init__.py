"""Steelyard decides which host a VM or GPU job goes to."""

from steelyard.messages.errors import (
    Conflict,
    Error,
    Forbidden,
    InvalidRequest,
    NotFound,
    NoValidHost,
    QuotaExceeded,
    Unavailable,
)

# Lazy, because the live client needs no numpy, and `--help` needs no client.
lazy from steelyard.client.blocking import blocking
lazy from steelyard.client.embedded import embedded
lazy from steelyard.client.events import subscribe_preemptions
lazy from steelyard.client.live import connect

__all__ = [
    "Conflict",
    "Error",
    "Forbidden",
    "InvalidRequest",
    "NoValidHost",
    "NotFound",
    "QuotaExceeded",
    "Unavailable",
    "blocking",
    "connect",
    "embedded",
    "subscribe_preemptions",
]
