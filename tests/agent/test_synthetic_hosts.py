import pytest

import steelyard
from steelyard.agent.simulation import report_hosts_once
from steelyard.agent.synthetic_hosts import generate_hosts
from steelyard.messages.codec import decode_message, encode_message
from steelyard.messages.reports import HostReport


def test_synthetic_hosts_are_valid_heterogeneous_and_deterministic():
    hosts = generate_hosts(200, seed=1, gpu_share=0.3)
    assert decode_message(encode_message(hosts), list[HostReport]) == hosts
    assert len({host.name for host in hosts}) == 200
    assert len({host.labels["model"] for host in hosts}) == 8
    assert len({(host.zone, host.cell) for host in hosts}) == 3
    assert {host.labels["simulated"] for host in hosts} == {"true"}
    assert {len(host.devices) for host in hosts} == {0, 2, 4, 8}
    assert (
        generate_hosts(50, seed=1, gpu_share=0.3) == hosts[:50] != generate_hosts(50, seed=2, gpu_share=0.3)
    )
    assert not any(host.devices for host in generate_hosts(200, seed=1))


async def test_real_host_on_any_page_blocks_synthetic_hosts():
    async with steelyard.embedded() as client:
        await report_hosts_once(client, generate_hosts(1_001, seed=0))
        await client.set_host(name="zeus", create=True)
        with pytest.raises(steelyard.Conflict, match="zeus"):
            await report_hosts_once(client, generate_hosts(1_100, seed=0))
        assert (await client.get_status()).hosts == 1_002
