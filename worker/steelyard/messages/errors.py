"""The error types of calls."""

from typing import Any, ClassVar


class Error(Exception):
    """A failed call. `type` names the kind, and `data` holds it with any details."""

    type: ClassVar[str] = "Error"
    code: int = -32000

    def __init__(self, message: str, **details: Any) -> None:
        super().__init__(message)
        self.data: dict[str, Any] = {**details, "type": self.type}


class InvalidRequest(Error):
    type = "InvalidRequest"
    code = -32602


class NoValidHost(Error):
    type = "NoValidHost"
    code = -32001


class Conflict(Error):
    type = "Conflict"
    code = -32002


class NotFound(Error):
    type = "NotFound"
    code = -32003


class Forbidden(Error):
    type = "Forbidden"
    code = -32004


class Unavailable(Error):
    type = "Unavailable"
    code = -32005


class QuotaExceeded(Error):
    type = "QuotaExceeded"
    code = -32006


ERROR_CLASSES: dict[str, type[Error]] = {kind.type: kind for kind in Error.__subclasses__()}
