import pytest

from steelyard import InvalidRequest
from steelyard.amqp.urls import format_address, parse_broker_urls


@pytest.mark.parametrize(
    ("authority", "expected_nodes"),
    [
        ("a", ["None None a:5672"]),
        ("a,b:1", ["None None a:5672", "None None b:1"]),
        ("u:p@a:1,v:q@b:2", ["u p a:1", "v q b:2"]),
        ("u:p@a, b:2 ,v:q@c,d,", ["u p a:5672", "u p b:2", "v q c:5672", "v q d:5672"]),
        ("u:p@[::1]:1,[::1]:2", ["u p [::1]:1", "u p [::1]:2"]),
        ("u:1,2@a", ["u 1,2 a:5672"]),
        ("u:p,q@a,u:p,q@b", ["u p,q a:5672", "u p,q b:5672"]),
        ("u:p@ss,word@a", ["u p@ss,word a:5672"]),
        ("u,v:p@a", ["u,v p a:5672"]),
        ("u:p%40%2C@a,b", ["u p@, a:5672", "u p@, b:5672"]),
    ],
)
def test_each_node_has_its_credentials_and_shares_the_rest(authority, expected_nodes):
    urls = parse_broker_urls(f"amqp://{authority}/v,1?name=a,b")
    assert [f"{url.user} {url.password} {format_address(url)}" for url in urls] == expected_nodes
    assert {(url.path, url.query["name"], url.query["heartbeat"]) for url in urls} == {("/v,1", "a,b", "5")}


@pytest.mark.parametrize(
    "text",
    [
        "",
        "http://u:secret@a",
        "amqp://",
        "amqp://u:secret@a,,b",
        "amqp://u:secret@a:1,b:port",
        "amqp://u:secret@a:1,b:99999",
        "amqp://u:secret@a b",
        "amqp://u:secret@a/v,amqp://u:secret@b/v",
    ],
)
def test_invalid_url_error_shows_the_syntax_without_the_password(text):
    with pytest.raises(InvalidRequest, match="host1:5672,host2:5672") as raised:
        parse_broker_urls(text)
    assert "secret" not in str(raised.value)
