"""The requests and responses for reservations and quotas."""

from typing import Annotated

from msgspec import Meta

from steelyard.messages import limits
from steelyard.messages.admin import Usage
from steelyard.messages.base import Name, Resources, Result, Strict, Traits
from steelyard.messages.devices import DeviceEntries
from steelyard.messages.numa import NumaRequest
from steelyard.messages.placing import Ask, Strategy


class CreateReservation(Strict, frozen=True):
    """Reserve `count` blocks, each placed as an instance of `project` with these fields would be.

    Without a `project` the reservation serves only moves, of any project.
    """

    name: Name
    count: Annotated[int, Meta(ge=1, le=limits.INSTANCES_PER_REQUEST)]
    resources: Resources
    project: Name | None = None
    devices: DeviceEntries | None = None
    numa: NumaRequest | None = None
    zone: Name | None = None
    required_traits: Traits | None = None
    tags: Annotated[dict[Name, Strategy], Meta(max_length=limits.LABELS)] | None = None
    expires_in_s: Annotated[float, Meta(gt=0, le=1e9)] | None = None

    def __post_init__(self) -> None:
        if not self.devices and not any(self.resources.values()):
            raise ValueError("resources: a block needs an amount above 0, or devices")
        self.to_ask()

    def to_ask(self) -> Ask:
        return Ask(
            resources={name: amount for name, amount in self.resources.items() if amount},
            project=self.project,
            devices=self.devices or None,
            numa=self.numa,
            zone=self.zone,
            required_traits=self.required_traits or None,
            tags=self.tags or None,
        )


class DeleteReservation(Strict, frozen=True):
    """Free the unused part of a reservation. Its instances stay, as ordinary ones."""

    name: Name
    list_unchanged: bool = False


class ReservationView(Result):
    """`hosts` counts the blocks on each host, and `unplaced` those that fit nowhere. `block` is one block."""

    name: str
    project: str | None
    count: int
    hosts: dict[str, int]
    unplaced: int
    instance_count: int
    block: Ask
    expires_at: float | None


class ReservationList(Result):
    reservations: list[ReservationView]


class QuotaView(Result):
    """For each key of the project's limits, `capacity` is the limit."""

    project: str
    usage: dict[str, Usage]


class QuotaList(Result):
    quotas: list[QuotaView]
