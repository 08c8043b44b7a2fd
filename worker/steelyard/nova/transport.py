"""The broker's addresses, TLS context and queue flags, from nova.conf."""

import ssl
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import parse_qsl, quote, unquote

from yarl import URL

from steelyard.amqp.urls import parse_broker_url
from steelyard.formats.text import prefix_errors
from steelyard.messages.errors import InvalidRequest
from steelyard.openstack.nova_conf import NovaConf
from steelyard.openstack.tls import create_tls_context

RABBIT_SECTION = "oslo_messaging_rabbit"
_QUORUM_ARGUMENTS = {
    "rabbit_quorum_delivery_limit": "x-delivery-limit",
    "rabbit_quorum_max_memory_length": "x-max-in-memory-length",
    "rabbit_quorum_max_memory_bytes": "x-max-in-memory-bytes",
}


@dataclass(frozen=True)
class Transport:
    """The flags must equal those that Nova's services use, or RabbitMQ refuses the declaration."""

    urls: list[URL] = field(repr=False)
    tls: ssl.SSLContext | None
    exchange: str
    durable: bool
    auto_delete: bool
    queue_arguments: dict[str, Any]
    fanout_durable: bool

    @classmethod
    def from_conf(cls, conf: NovaConf) -> Self:
        address, _, query = (conf.get_value("DEFAULT", "transport_url") or "").partition("?")
        rabbit_conf = _apply_query_overrides(conf, query)
        is_quorum = rabbit_conf.get_bool(RABBIT_SECTION, "rabbit_quorum_queue")
        tls = _create_broker_context(rabbit_conf) if rabbit_conf.get_bool(RABBIT_SECTION, "ssl") else None
        return cls(
            urls=_parse_broker_urls(address, "amqps" if tls else "amqp"),
            tls=tls,
            exchange=conf.get_value("DEFAULT", "control_exchange") or "nova",
            durable=is_quorum or rabbit_conf.get_bool(RABBIT_SECTION, "amqp_durable_queues"),
            auto_delete=rabbit_conf.get_bool(RABBIT_SECTION, "amqp_auto_delete"),
            queue_arguments=_build_queue_arguments(rabbit_conf, is_quorum),
            fanout_durable=rabbit_conf.get_bool(RABBIT_SECTION, "rabbit_transient_quorum_queue")
            or rabbit_conf.get_bool(RABBIT_SECTION, "rabbit_stream_fanout"),
        )


def _apply_query_overrides(conf: NovaConf, query: str) -> NovaConf:
    """Return the RabbitMQ section of `conf`, overridden by the `query` of transport_url."""
    options = {
        key: conf.get_value(RABBIT_SECTION, key) or "" for key in conf.list_keys(RABBIT_SECTION)
    } | dict(parse_qsl(query))
    lines = [f"{key} = {' '.join(value.split()).replace('$', '$$')}" for key, value in options.items()]
    merged = NovaConf()
    merged.add_source(
        "\n".join([f"[{RABBIT_SECTION}]", *lines]),
        f"nova.conf, [{RABBIT_SECTION}] with the query of transport_url",
    )
    return merged


def _parse_broker_urls(address: str, scheme: str) -> list[URL]:
    """Return one URL per node of `rabbit://user:password@a:5672,user:password@b:5672/vhost`."""
    driver, _, rest = address.partition("://")
    nodes, _, vhost = rest.partition("/")
    if driver not in ("rabbit", "kombu") or not nodes:
        raise InvalidRequest("nova.conf: [DEFAULT] transport_url must be a rabbit:// URL")
    urls = []
    for node in filter(None, nodes.split(",")):
        credentials, _, host_port = node.rpartition("@")
        user, _, password = (credentials or "guest:guest").partition(":")
        # Nova's default port is the same with TLS.
        port = "" if host_port.rpartition(":")[2].isdigit() else ":5672"
        urls.append(
            f"{scheme}://{_encode_url_component(user)}:{_encode_url_component(password)}@"
            f"{host_port}{port}/{_encode_url_component(vhost or '/')}"
        )
    with prefix_errors("nova.conf: transport_url"):
        return list(map(parse_broker_url, urls))


def _encode_url_component(text: str) -> str:
    return quote(unquote(text), safe="")


def _build_queue_arguments(conf: NovaConf, is_quorum: bool) -> dict[str, Any]:
    if is_quorum:
        limits = {name: conf.get_int(RABBIT_SECTION, key) for key, name in _QUORUM_ARGUMENTS.items()}
        return {"x-queue-type": "quorum", **{name: value for name, value in limits.items() if value}}
    return {"x-ha-policy": "all"} if conf.get_bool(RABBIT_SECTION, "rabbit_ha_queues") else {}


def _create_broker_context(conf: NovaConf) -> ssl.SSLContext:
    """Return a context that always verifies the broker, by default against the system's CA store."""
    try:
        context = create_tls_context(conf.get_value(RABBIT_SECTION, "ssl_ca_file"))
        if certificate := conf.get_value(RABBIT_SECTION, "ssl_cert_file"):
            context.load_cert_chain(certificate, conf.get_value(RABBIT_SECTION, "ssl_key_file") or None)
    except OSError as error:
        raise InvalidRequest(
            f"nova.conf: [{RABBIT_SECTION}] names an unusable TLS file: {error.strerror}"
        ) from None
    context.check_hostname = conf.get_bool(RABBIT_SECTION, "ssl_enforce_hostname_verification", True)
    if conf.get_value(RABBIT_SECTION, "tls_minimum_version") == "1.3":
        context.minimum_version = ssl.TLSVersion.TLSv1_3
    return context
