"""A rebuild or a hard reboot undefines a domain and defines it again. Its capacity must stay allocated."""

from msgspec.structs import replace

from steelyard.messages.reports import ListedInstance

TIMEOUT_S = 120.0


class MissingDomains:
    def __init__(self) -> None:
        # By id: the last state of each domain, and the time at which it was first missing, if it is.
        self._domains: dict[str, tuple[ListedInstance, float | None]] = {}

    def extend_listing(self, instances: tuple[ListedInstance, ...], now: float) -> tuple[ListedInstance, ...]:
        """Return `instances`, plus those of earlier calls that have been missing for under TIMEOUT_S."""
        previous_domains, self._domains = self._domains, {item.id: (item, None) for item in instances}
        for instance_id, (instance, missing_since) in previous_domains.items():
            missing_since = now if missing_since is None else missing_since
            if instance_id not in self._domains and now - missing_since < TIMEOUT_S:
                self._domains[instance_id] = replace(instance, is_missing=True), missing_since
        return tuple(instance for instance, _ in self._domains.values())
