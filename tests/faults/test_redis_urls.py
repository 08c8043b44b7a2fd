"""A Redis URL is parsed as intended, or rejected with the cause and without its password."""

import pytest
from redis.asyncio.sentinel import SentinelManagedSSLConnection

from steelyard import InvalidRequest
from steelyard.store.connection import connect_redis


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://u:hush@localhost", "must look like"),
        ("redis://u:hush@localhost:port", "must look like"),
        ("redis://u:hush@localhost?protocol=3", "may not set protocol"),
        ("redis://u:hush@localhost?cafile=ca.pem", "cafile"),
        ("redis://u:hush@localhost?ssl_ca_certs=ca.pem", "ssl_ca_certs"),
        ("rediss://u:hush@localhost?ssl_cert_reqs=maybe", "maybe"),
        ("redis+sentinel://u:hush@localhost", "name of the service"),
        ("redis+sentinel://u:hush@localhost:port/service", "must look like"),
        ("redis+sentinel://u:hush@localhost/service?typo=1", "typo"),
    ],
)
def test_invalid_url_is_rejected(url, cause):
    with pytest.raises(InvalidRequest, match=cause) as exc_info:
        connect_redis(url)
    assert "hush" not in str(exc_info.value)


def test_sentinel_url_sets_credentials_and_tls_per_server():
    url = (
        "rediss+sentinel://u:a%40b@localhost:1,localhost/fleet/2?ssl_ca_certs=ca.pem&sentinel_password=other"
    )
    pool = connect_redis(url).connection_pool
    primary = pool.make_connection()
    assert isinstance(primary, SentinelManagedSSLConnection)
    assert (pool.service_name, primary.username, primary.password, primary.db) == ("fleet", "u", "a@b", 2)
    sentinels = [client.connection_pool.make_connection() for client in pool.sentinel_manager.sentinels]
    assert [(connection.port, connection.password) for connection in sentinels] == [
        (1, "other"),
        (26379, "other"),
    ]
    assert {connection.ca_certs for connection in (primary, *sentinels)} == {"ca.pem"}
