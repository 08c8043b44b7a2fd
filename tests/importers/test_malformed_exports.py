"""Fuzz test: a corrupted export yields a fleet that the engine accepts, or InvalidRequest."""

import json
import random

import pytest

import steelyard
from steelyard.importers.merge import import_fleet
from steelyard.messages.errors import InvalidRequest

FUZZ_VALUES = [
    None,
    "",
    " ",
    -1,
    0,
    0.5,
    1e300,
    10**30,
    True,
    [],
    {},
    [[1]],
    {"a": None},
    "é" * 300,
    "[",
    "{1}",
    "'",
]


def replace_random_value(value, rng):
    """Replace or drop one value, at any depth."""
    key = rng.choice(list(value)) if isinstance(value, dict) else rng.randrange(len(value))
    if isinstance(value[key], dict | list) and value[key] and rng.random() < 0.9:
        replace_random_value(value[key], rng)
    elif rng.random() < 0.2:
        del value[key]
    else:
        value[key] = rng.choice(FUZZ_VALUES)


def generate_corrupted_text(path, rng):
    text = path.read_text()
    if path.suffix == ".json":
        replace_random_value(document := json.loads(text), rng)
        return json.dumps(document)
    index = rng.randrange(len(text))
    return text[:index] + rng.choice('",;\n\t$=[- 9e.') + text[index + rng.randrange(3) :]


@pytest.mark.parametrize("source", ["openstack", "kubernetes", "hosts.csv"])
async def test_malformed_export_is_imported_or_rejected(
    examples_directory, openstack_directory, tmp_path, source
):
    rng, rejection_count, iteration_count = random.Random(1), 0, 80
    input_directory = openstack_directory
    if source != "openstack":
        input_directory = tmp_path / "alone"
        input_directory.mkdir()
        source_path = next((examples_directory / source).glob("*"), examples_directory / source)
        (input_directory / source_path.name).write_text(source_path.read_text())
    paths = sorted(input_directory.rglob("*.*"))
    for _ in range(iteration_count):
        path = rng.choice(paths)
        original_text = path.read_text()
        path.write_text(generate_corrupted_text(path, rng))
        try:
            fleet, _ = import_fleet([input_directory])
        except InvalidRequest:
            rejection_count += 1
        else:
            async with steelyard.embedded(fleet) as client:
                assert len((await client.call("list_hosts", {}))["hosts"]) == len(fleet.hosts)
        path.write_text(original_text)
    assert 0 < rejection_count < iteration_count
