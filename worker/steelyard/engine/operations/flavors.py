"""Resolves the `flavor` of a request."""

from msgspec.structs import asdict, replace

from steelyard.messages.config import Config
from steelyard.messages.errors import InvalidRequest
from steelyard.messages.placing import Search


def expand_flavor[S: Search](config: Config, request: S) -> S:
    """Return `request` with the values of the flavor that it names as defaults."""
    for flavor in config.flavors:
        if flavor.name == request.flavor:
            return replace(request, **flavor.apply_defaults(asdict(request)))
    raise InvalidRequest(f"flavor: the config has no flavor {request.flavor!r}")
