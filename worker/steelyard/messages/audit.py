"""The audit log of operators' changes, and the config's versions."""

from steelyard.messages.base import Name, PageSize, Result, Serial, Strict


class AuditEntry(Result):
    """One change. `user` is the message's `user_id`, which the broker validated; null if it had none.

    `target` names the host, reservation or config version. `changes` has a line for each difference.
    """

    id: int
    at: float
    user: str | None
    method: str
    target: str
    changes: list[str]


class ListAudit(Strict, frozen=True):
    """Newest first. Pass `next` back as `before` for older entries."""

    user: Name | None = None
    before: Serial | None = None
    limit: PageSize = 100


class AuditPage(Result, omit_defaults=True):
    entries: list[AuditEntry]
    next: int | None = None


class ConfigVersion(Result):
    """`change` made this version; it is null for one from before the audit log."""

    version: int
    change: AuditEntry | None


class ConfigVersions(Result):
    """The versions that `get_config` can return, newest first."""

    versions: list[ConfigVersion]
