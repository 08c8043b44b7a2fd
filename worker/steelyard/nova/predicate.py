"""A hashable test of one host, whose result the engine caches until the host changes."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from steelyard.nova.host_state import HostState


class HostPredicate(NamedTuple):
    # Released: the `refused` log event reports it in the keys of `rejected`.
    name: str
    function: Callable[..., bool]
    arguments: tuple[Hashable, ...] = ()

    def accepts_host(self, host: HostState) -> bool:
        return self.function(host, *self.arguments)


def create_predicate(name: str, function: Callable[..., bool], *arguments: Hashable) -> HostPredicate:
    return HostPredicate(name, function, arguments)
