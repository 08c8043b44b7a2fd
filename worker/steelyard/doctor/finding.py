"""The outcome of one check."""

from typing import Literal

import msgspec


class Finding(msgspec.Struct, omit_defaults=True):
    """A problem stops service or endangers a guarantee now; a warning does not yet."""

    check: str
    level: Literal["ok", "warning", "problem"]
    detail: str
    remedy: str | None = msgspec.field(default=None, name="mend")
