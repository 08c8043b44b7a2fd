"""A fleet in this process's memory, with the methods and responses of a live one."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import msgspec

from steelyard.client.base import Client
from steelyard.engine.api import Deadline, Engine
from steelyard.messages.codec import decode_message, encode_message
from steelyard.messages.fleet_file import FleetFile
from steelyard.messages.methods import Method
from steelyard.service.in_memory import InMemoryService
lazy from steelyard.formats.fleet_file import read_fleet


class EmbeddedClient(Client):
    def __init__(self, service: InMemoryService) -> None:
        self.service = service

    async def _send_request(self, method: Method, params: Any, *, as_builtins: bool) -> Any:
        # A round trip through JSON, because structs validate their fields only when decoded.
        validated_params = decode_message(encode_message(params), method.params)
        result = await self.service.dispatch_call(method, validated_params)
        return msgspec.json.decode(encode_message(result)) if as_builtins else result


@asynccontextmanager
async def embedded(
    fleet: FleetFile | Path | str | None = None, seed: int | None = None
) -> AsyncIterator[EmbeddedClient]:
    """Yield a client of an empty fleet, or of the fleet file `fleet` with a frozen clock.

    `seed` makes random choices reproducible.
    """
    if isinstance(fleet, Path | str):
        fleet = read_fleet(fleet)
    deadline = Deadline(time.thread_time)
    if fleet is None:
        yield EmbeddedClient(InMemoryService(engine=Engine(seed, deadline)))
    else:
        yield EmbeddedClient(InMemoryService.from_file(fleet, seed, deadline))
