"""A private copy of a fleet, on which plans are computed."""

import fnmatch
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from steelyard.client.base import Client
from steelyard.client.paging import iter_pages
from steelyard.engine.api import Engine, FleetView
from steelyard.messages.admin import GetConfig, SetConfig, SetHost
from steelyard.messages.base import normalize_host_name
from steelyard.messages.errors import InvalidRequest, NotFound
from steelyard.messages.fleet_file import Assumption, FleetFile, FleetGroup
from steelyard.messages.reports import HostReport
from steelyard.service.in_memory import InMemoryService
from steelyard.util.gc import pause_gc


@dataclass(frozen=True)
class Snapshot:
    """An engine whose clock is frozen. Only a fleet file has `groups` and `assumptions`."""

    engine: Engine
    groups: Sequence[FleetGroup] = ()
    assumptions: Sequence[Assumption] = ()

    @classmethod
    @pause_gc()
    def from_file(cls, fleet_file: FleetFile) -> Snapshot:
        engine = InMemoryService.from_file(fleet_file, seed=0).engine
        return cls(engine, fleet_file.groups, fleet_file.assumptions)

    @property
    def view(self) -> FleetView:
        return self.engine.view

    @pause_gc()
    def copy_fleet(self, seed: int) -> Snapshot:
        return Snapshot(
            Engine.from_records(self.view.records, self.view.now, seed), self.groups, self.assumptions
        )

    def require_row(self, host_name: str) -> int:
        """Return the row of a host, or raise NotFound."""
        row = self.view.find_row(host_name)
        if row is None or not self.view.known[row]:
            raise NotFound(f"no host is named {host_name!r}")
        return row

    def get_unlisted_usage(self, row: int) -> dict[str, int]:
        """Return the amounts that the host reports as `used`, which belong to no listed instance."""
        host = self.view.get_host(row)
        inventory = host.spec.inventory if host and host.spec else {}
        return {name: item.used for name, item in inventory.items() if item.used}

    def match_instances(self, patterns: Collection[str]) -> dict[str, set[str]]:
        """Return, for each glob, the ids of the instances whose id, name or project matches it."""
        ids_by_value: dict[str, set[str]] = defaultdict(set)
        for instance_id, record in self.view.iter_instances() if patterns else ():
            ids_by_value[instance_id].add(instance_id)
            ids_by_value[record.project or instance_id].add(instance_id)
        for row in range(self.view.row_count if patterns else 0):
            for listing in self.view.get_listing(row):
                ids_by_value[listing.name or listing.id].add(listing.id)
        return {
            pattern: set().union(
                ids_by_value.get(pattern, ()),
                *map(ids_by_value.__getitem__, fnmatch.filter(ids_by_value, pattern)),
            )
            for pattern in patterns
        }

    def list_assumptions(self, resource_classes: Collection[str], flavors: Iterable[str | None]) -> list[str]:
        """Return the text of the assumptions that affect a figure with these classes and flavors."""
        flavor_names = set(flavors)
        return [
            assumption.text
            for assumption in self.assumptions
            if not (assumption.resources or assumption.flavors)
            or any(name in resource_classes for name in assumption.resources)
            or not flavor_names.isdisjoint(assumption.flavors)
        ]

    def add_hosts(self, count: int, template_name: str) -> None:
        """Add `count` empty copies of a host, in its zone, rack, aggregates, pools and tags."""
        row = self.require_row(template_name)
        template = self.view.get_host(row)
        if template is None or template.spec is None:
            raise InvalidRequest(f"--like: host {template_name!r} has never reported its inventory")
        fields: dict[str, Any] = asdict(template.spec) | {
            "inventory": {name: replace(item, used=0) for name, item in template.spec.inventory.items()},
            "devices": tuple(
                replace(device, used_memory_mb=0, healthy=True) for device in template.spec.devices
            ),
            "metrics": self.view.get_metrics(row),
        }
        host_count = int(self.view.known.sum())
        names = [f"{template.name[:200]} (copy {host_count + index})" for index in range(count)]
        for name in names:
            self.engine.execute("report_host", HostReport(name=name, **fields))
            self.engine.execute("set_host", SetHost(name, enabled=True))
        config = msgspec.to_builtins(self.engine.execute("get_config", GetConfig()).config)
        for section, field in (("aggregates", "hosts"), ("pools", "hosts"), ("tags", "members")):
            for item in config.get(section, ()):
                members = map(normalize_host_name, item.get(field, ()))
                if normalize_host_name(template.name) in members and (
                    section != "tags" or item.get("kind", "host") == "host"
                ):
                    item[field] = [*item[field], *names]
        self.engine.execute("set_config", SetConfig(config))


async def fetch_snapshot(client: Client) -> Snapshot:
    """Copy a live fleet. It is read page by page, so it may change between two pages."""
    now, records = 0.0, dict[str, str]()
    async for page in iter_pages(client.export_state):
        now = now or page.now
        records |= msgspec.msgpack.decode(page.records, type=dict[str, str])
    with pause_gc():
        return Snapshot(Engine.from_records(records, now, seed=0))
