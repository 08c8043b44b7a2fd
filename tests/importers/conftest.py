import json
import shutil
from pathlib import Path

import msgspec
import pytest

from steelyard.importers.merge import import_fleet
from steelyard.messages.config import Flavor
from steelyard.messages.placing import Capacity
from steelyard.service.in_memory import InMemoryService


@pytest.fixture(scope="session")
def examples_directory(pytestconfig):
    return pytestconfig.rootpath / "examples"


@pytest.fixture
def openstack_directory(examples_directory, tmp_path):
    """A copy of the example OpenStack exports, for a test to change."""
    return shutil.copytree(examples_directory / "openstack", tmp_path / "cloud")


@pytest.fixture
def fleet_importer(tmp_path):
    """Import `paths`, and files given as `name=content`. Returns the fleet and the notes."""

    def import_files(*paths, options=None, **files):
        for name, content in files.items():
            text = content if isinstance(content, str) else json.dumps(content)
            (tmp_path / name).write_bytes(text.encode())
        fleet, notes = import_fleet([*paths, *(tmp_path / name for name in files)], options)
        return fleet, "\n".join(notes)

    return import_files


@pytest.fixture
def importer(fleet_importer):
    """Like `fleet_importer`, but returns the hosts by name, the config and the notes."""

    def import_files(*paths, **files):
        fleet, notes = fleet_importer(*paths, **files)
        return {host.name: host for host in fleet.hosts}, fleet.config, notes

    return import_files


@pytest.fixture(scope="session")
def data_directory():
    """Small synthetic files that are easy to misread."""
    return Path(__file__).parent / "data"


@pytest.fixture
def capacity_counter():
    """Count how many instances of `flavor`, with the request fields `fields`, fit in a fleet."""

    def count_capacity(fleet, flavor=None, **fields):
        if flavor:
            entry = next(entry for entry in fleet.config["flavors"] if entry["name"] == flavor)
            fields = msgspec.convert(entry, Flavor).apply_defaults(fields)
        service = InMemoryService.from_file(fleet)
        return service.call_method("capacity", msgspec.convert(msgspec.to_builtins(fields), Capacity)).count

    return count_capacity
