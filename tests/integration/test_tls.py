"""TLS to both servers, with certificates verified."""

import pytest

import steelyard
from tests.support import Certificates, RabbitMQ, Redis, Stack, wait_until

# The server's certificate is for `localhost`, and comes from the authority called `ours`.
UNTRUSTED_CASES = [
    pytest.param("localhost", "another", "certificate verify failed", id="another authority"),
    pytest.param("localhost", None, "certificate verify failed", id="the system's authorities"),
    pytest.param("127.0.0.1", "ours", "mismatch", id="another host name"),
]


@pytest.fixture(scope="module")
def authorities(tmp_path_factory):
    return {name: Certificates(tmp_path_factory.mktemp(name)) for name in ("ours", "another")}


@pytest.fixture(scope="module")
def servers(authorities):
    with RabbitMQ(tls=authorities["ours"]) as broker, Redis(tls=authorities["ours"]) as redis:
        yield broker, redis


@pytest.fixture
def stack(servers, authorities):
    broker, redis = servers

    def build_query(option, authority):
        return f"?{option}={authorities[authority].ca_certificate}" if authority else ""

    with Stack(broker, redis.url) as stack:
        credentials = f"{broker.user}:{broker.password}"
        stack.amqps = lambda host, authority: (
            f"amqps://{credentials}@{host}:{broker.tls_port}/{stack.vhost}{build_query('cafile', authority)}"
        )
        stack.rediss = lambda host, authority: (
            f"rediss://{host}:{redis.tls_port}{build_query('ssl_ca_certs', authority)}"
        )
        yield stack


async def test_an_instance_is_placed_over_tls(stack):
    stack.amqp_url, stack.redis_url = stack.amqps("localhost", "ours"), stack.rediss("localhost", "ours")
    (worker,) = stack.start_workers(1)
    async with steelyard.connect(stack.amqp_url) as client:
        await client.report_host(name="h1", inventory={"VCPU": {"total": 4}})
        response = await client.select_destinations(instances=("a",), resources={"VCPU": 1})
    assert response.selections[0].host == "h1"
    assert stack.broker.password not in worker.log


@pytest.mark.parametrize(("host", "authority", "cause"), UNTRUSTED_CASES)
async def test_client_rejects_unverifiable_broker_certificate(stack, host, authority, cause):
    with pytest.raises(steelyard.Unavailable, match=cause):
        async with steelyard.connect(stack.amqps(host, authority), timeout=1):
            pass


@pytest.mark.parametrize(("host", "authority", "cause"), UNTRUSTED_CASES)
def test_worker_rejects_unverifiable_redis_certificate(stack, host, authority, cause):
    stack.redis_url = stack.rediss(host, authority)
    worker = stack.create_worker().spawn_process()
    wait_until(lambda: worker.get_log_events("waiting_for_store") or not worker.is_running, "a complaint")
    assert cause in worker.get_log_events("waiting_for_store")[0]["error"]


async def test_missing_ca_file_is_an_error(stack):
    url = stack.amqps("localhost", None) + "?cafile=/no/such/authority.pem"
    with pytest.raises(steelyard.Error, match="No such file"):
        async with steelyard.connect(url, timeout=1):
            pass
