import re

import pytest

import steelyard
from steelyard.demo.scenario import generate_demo_hosts, register_temporary_hosts


def test_demo_shows_selection_build_failure_and_rejection(cli):
    output = cli("demo", env={"STEELYARD_AMQP_URL": "not a URL, and not used"}).stdout
    best_host = re.search(r"HOST +WEIGHT +ram.*\n(\S+)", output)[1]
    failed_host, retry_host = re.findall(r"goes to (sim-\d+)", output)
    assert best_host == failed_host != retry_host
    assert re.search(rf"{failed_host} +-999,9\d\d", output)
    assert len(set(re.findall(r"demo-replica-\d +\S+ +(az\d)", output))) == 3
    [rejection] = re.findall("Refused: .*", output)
    assert "MEMORY_MB" in rejection
    placed_counts = dict(re.findall(r"^(spread|defrag)\D+(\d+) +\d+%$", output, re.MULTILINE))
    assert int(placed_counts["defrag"]) > int(placed_counts["spread"])


async def test_demo_hosts_are_removed_after_exception():
    async with steelyard.embedded() as client:
        with pytest.raises(BrokenPipeError):
            async with register_temporary_hosts(client, generate_demo_hosts()):
                await client.select_destinations(instances=["a"], resources={"VCPU": 1})
                raise BrokenPipeError
        status = await client.get_status()
        assert (status.hosts, status.instances) == (0, 0)
