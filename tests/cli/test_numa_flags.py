"""The NUMA flags, from the command line to the selection."""

import json

import pytest

NODES = [
    {
        "id": index,
        "dedicated_cpus": list(range(first_cpu, first_cpu + 6)),
        "siblings": [[cpu, cpu + 1] for cpu in range(first_cpu, first_cpu + 6, 2)],
        "memory_mb": {"4": 4096, "1048576": 4096},
    }
    for index, first_cpu in enumerate((0, 6))
]
HOST = {"name": "a", "inventory": {"PCPU": {"total": 12}, "MEMORY_MB": {"total": 16384}}, "numa_nodes": NODES}


@pytest.fixture
def numa_cli(cli, tmp_path):
    (path := tmp_path / "fleet.json").write_text(json.dumps({"hosts": [HOST]}))
    return cli.with_target("--fleet", path)


def test_flags_select_nodes_pins_pages_and_an_emulator_cpu(numa_cli):
    flags = "--pcpu 4 --ram 4G --numa-nodes 2 --page-size 1G --thread-policy require --isolate-emulator"
    (selection,) = numa_cli.run_json("place", "vm", *flags.split(), "--local-devices", "preferred")[
        "selections"
    ]
    assert selection["resources"] == {"PCPU": 5, "MEMORY_MB": 4096}
    assert [(len(use["pinned_cpus"]), use["page_size_kb"]) for use in selection["numa"]] == [
        (3, 2**20),
        (2, 2**20),
    ]


@pytest.mark.parametrize(("page_size", "expected_count"), [("large", 2), ("small", 2), ("any", 4), ("2M", 0)])
def test_page_size_limits_capacity(numa_cli, page_size, expected_count):
    result = numa_cli.run_json("capacity", "--pcpu", 2, "--ram", "4G", "--page-size", page_size)
    assert result["count"] == expected_count
