"""Finds a host by either of its names: `cmp-01.example.net` in some exports is `cmp-01` in others."""

from collections import Counter, defaultdict
from collections.abc import Collection

from steelyard.importers.exports import Host
from steelyard.importers.notes import ImportNotes
from steelyard.messages.base import normalize_host_name


def _get_short_name(key: str) -> str:
    first_label = key.partition(".")[0]
    return key if first_label.isdecimal() else first_label  # An IP address has no short form.


class HostIndex:
    def __init__(self, notes: ImportNotes) -> None:
        self.hosts: list[Host] = []
        self._notes = notes
        self._hosts_by_key: dict[str, Host] = {}
        self._keys_by_short_name: dict[str, list[str]] = defaultdict(list)

    def add_host(self, host: Host) -> None:
        self.hosts.append(host)
        self._hosts_by_key[normalize_host_name(host.name)] = host
        self._keys_by_short_name[_get_short_name(normalize_host_name(host.name))].append(
            normalize_host_name(host.name)
        )

    def rename_host(self, host: Host, name: str) -> None:
        """Rename `host` to `name`. The old name remains an alias."""
        host.name, self._hosts_by_key[normalize_host_name(name)] = name, host

    def has_name(self, name: str) -> bool:
        return normalize_host_name(name) in self._hosts_by_key

    def is_ambiguous(self, name: str) -> bool:
        return len(self._keys_by_short_name.get(normalize_host_name(name), ())) > 1

    def match_names(self, names: Collection[str]) -> dict[str, Host]:
        """Match `names` exactly, or else by a short name that only one of them and only one host has."""
        short_name_counts = Counter(map(_get_short_name, set(map(normalize_host_name, names))))
        matches = {}
        for name in names:
            key = normalize_host_name(name)
            if key in self._hosts_by_key:
                matches[name] = self._hosts_by_key[key]
            elif (
                short_name_counts[_get_short_name(key)] == 1
                and len(candidate_keys := self._keys_by_short_name.get(_get_short_name(key), [])) == 1
            ):
                matches[name] = self._hosts_by_key[candidate_keys[0]]
                if "." in key and "." in candidate_keys[0]:
                    self._notes.add_note(
                        "Treated as one host despite different domains", f"{name} and {candidate_keys[0]}"
                    )
        return matches

    def resolve_names(self, names: Collection[str], source: str) -> dict[str, Host]:
        """Call `match_names`, and note the `names` from `source` that match no host."""
        matches = self.match_names(names)
        if unmatched_names := [name for name in names if name not in matches]:
            self._notes.add_note(f"Named in {source}, but matching no single imported host", *unmatched_names)
        return matches
