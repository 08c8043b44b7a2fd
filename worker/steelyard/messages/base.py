"""Base classes and bounded scalars that all messages share."""

from typing import Annotated

from msgspec import Meta, Struct

from steelyard.messages import limits


class Strict(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    """Requests and config: a misspelt field is an error."""


class Lenient(Struct, frozen=True, omit_defaults=True, gc=False):
    """Reports: unknown fields are ignored, so agents can be upgraded before workers."""


class Result(Struct, gc=False):
    """Responses: every field is always present."""


Name = Annotated[str, Meta(min_length=1, max_length=limits.NAME_LENGTH)]
HostName = Annotated[str, Meta(min_length=1, max_length=limits.HOST_NAME_LENGTH)]
Text = Annotated[str, Meta(max_length=limits.TEXT_LENGTH)]
ResourceClass = Annotated[str, Meta(pattern=r"^[A-Z][A-Z0-9_]*$(?!\n)", max_length=limits.NAME_LENGTH)]
Amount = Annotated[int, Meta(ge=0, le=limits.AMOUNT)]
Positive = Annotated[int, Meta(ge=1, le=limits.AMOUNT)]
Serial = Annotated[int, Meta(ge=0, le=2**53)]
Number = Annotated[float, Meta(ge=-1e18, le=1e18)]
PageSize = Annotated[int, Meta(ge=1, le=limits.PAGE_SIZE)]

Resources = Annotated[dict[ResourceClass, Amount], Meta(max_length=limits.CLASSES_PER_ITEM)]
Labels = Annotated[dict[Name, Text], Meta(max_length=limits.LABELS)]
Traits = Annotated[tuple[Name, ...], Meta(max_length=limits.TRAITS)]
HostNames = Annotated[tuple[HostName, ...], Meta(max_length=limits.HOSTS)]
DeviceNames = Annotated[tuple[Name, ...], Meta(max_length=limits.TRAITS)]


def normalize_host_name(name: str) -> str:
    """Host names match in any letter case."""
    return name.casefold()
