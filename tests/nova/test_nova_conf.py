"""Parsing and validation of nova.conf."""

import asyncio
from unittest.mock import AsyncMock

import pytest
from typer.testing import CliRunner

from steelyard.cli import app
from steelyard.messages.errors import InvalidRequest
from steelyard.nova.check import find_unsupported_settings
from steelyard.nova.databases import ApiDatabase, Database, expand_url_template
from steelyard.nova.placement_client import PlacementClient
from steelyard.nova.settings import Settings
from steelyard.nova.transport import Transport


def parse_transport(nova, url="rabbit://nova:secret@mq/", rabbit_options=""):
    return Transport.from_conf(
        nova.parse_conf(f"[DEFAULT]\ntransport_url = {url}\n[oslo_messaging_rabbit]\n{rabbit_options}")
    )


def test_cluster_url_is_parsed(nova):
    transport = parse_transport(nova, "rabbit://nova:p%40ss@a,nova:p@ss@[::1]:5673/cell%2F1")
    assert [(url.host, url.port, url.password, url.raw_path) for url in transport.urls] == [
        ("a", 5672, "p@ss", "/cell%2F1"),
        ("::1", 5673, "p@ss", "/cell%2F1"),
    ]
    assert "p@ss" not in repr(transport)
    assert parse_transport(nova).urls[0].raw_path == "/%2F"


def test_url_query_overrides_section_options(nova):
    transport = parse_transport(nova, "rabbit://nova:secret@mq:5671/?ssl=1", "ssl = false")
    assert transport.urls[0].scheme == "amqps"
    assert transport.tls.check_hostname


@pytest.mark.parametrize(
    ("rabbit_options", "expected_flags"),
    [
        ("", (False, {}, False)),
        ("amqp_durable_queues = true", (True, {}, False)),
        ("rabbit_quorum_queue = true", (True, {"x-queue-type": "quorum"}, False)),
        ("rabbit_transient_quorum_queue = true", (False, {}, True)),
        ("rabbit_ha_queues = true", (False, {"x-ha-policy": "all"}, False)),
    ],
)
def test_queue_flags(nova, rabbit_options, expected_flags):
    transport = parse_transport(nova, rabbit_options=rabbit_options)
    assert (transport.durable, transport.queue_arguments, transport.fanout_durable) == expected_flags


@pytest.mark.parametrize(
    "url", ["", "kafka://nova:secret@mq/", "rabbit://nova:secret/x@mq/", "rabbit://u:secret@mq:x/"]
)
def test_invalid_transport_url_error_names_option_and_omits_value(nova, url):
    with pytest.raises(InvalidRequest, match="transport_url") as raised:
        parse_transport(nova, url)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("url", ["", "secret", "postgresql://u:secret@db/n", "mysql://u:secret@db:secret/n"])
def test_invalid_database_url_error_names_database_and_omits_url(url):
    with pytest.raises(InvalidRequest, match="the API database") as raised:
        Database("the API database", url)
    assert "secret" not in str(raised.value)


def test_connection_parameters_are_appended_to_api_and_cell_urls(nova, monkeypatch):
    urls = []
    monkeypatch.setattr("sqlalchemy.create_engine", lambda url, **options: urls.append(url))
    conf = nova.parse_conf(
        "[api_database]\nconnection = mysql://u@db/api?charset=utf8\n"
        "connection_parameters = ssl_ca=/api.pem\n"
        "[database]\nconnection_parameters = ssl_ca=/cell.pem"
    )
    api_database = ApiDatabase(conf, Settings.from_conf(conf))
    monkeypatch.setattr(Database, "fetch_rows", AsyncMock(return_value=[("c1", "mysql://u@db/cell1", False)]))
    asyncio.run(api_database.fetch_cells())
    assert [dict(url.query) for url in urls] == [
        {"charset": "utf8", "ssl_ca": "/api.pem"},
        {"ssl_ca": "/cell.pem"},
    ]


def test_cell_url_template_is_expanded():
    template = "{scheme}://{username}:{password}@{hostname}/cell1?{query}"
    assert (
        expand_url_template(template, "mysql+pymysql://u:p@db/nova?charset=utf8")
        == "mysql+pymysql://u:p@db/cell1?charset=utf8"
    )
    assert expand_url_template("mysql://u:{odd}@db/n", None) == "mysql://u:{odd}@db/n"


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        ("", "auth_type is not set"),
        ("auth_type = secret", "no installed plugin"),
        ("auth_type = password", "auth-url|auth_url"),
    ],
)
def test_invalid_auth_config_is_rejected(nova, section, cause):
    with pytest.raises(InvalidRequest, match=cause) as raised:
        PlacementClient.from_conf(nova.parse_conf(f"[placement]\npassword = secret\n{section}"))
    assert "secret" not in str(raised.value)


def test_service_down_time_exceeds_report_interval(nova):
    assert Settings.from_conf(nova.parse_conf("[DEFAULT]\nreport_interval = 60")).service_down_time_s == 150


@pytest.mark.parametrize(
    ("section", "line", "expected_text"),
    [
        ("filter_scheduler", "enabled_filters = ComputeFilter,RackFilter", "the filter RackFilter"),
        ("filter_scheduler", "enabled_filters = ComputeFilter\n  password = secret", "not a name"),
        ("filter_scheduler", "available_filters = site.ComputeFilter", "the filter site.ComputeFilter"),
        ("filter_scheduler", "weight_classes = site.RAMWeigher", "the weigher site.RAMWeigher"),
        ("filter_scheduler", "weight_classes = nova.scheduler.weights.new.New", "the weigher nova"),
        ("scheduler", "packing = secret", "packing must be none or defrag"),
        ("DEFAULT", "config_source = vault", "config_source"),
        ("DEFAULT", "servicegroup_driver = mc", "servicegroup_driver"),
    ],
)
def test_unsupported_setting_aborts_startup(tmp_path, section, line, expected_text):
    (tmp_path / "nova.conf").write_text("[DEFAULT]\ntransport_url = rabbit://unused/\n")
    (tmp_path / "site.conf").write_text(f"[{section}]\n{line}\n")
    arguments = [
        "nova-scheduler",
        "--config-file",
        str(tmp_path / "nova.conf"),
        "--config-dir",
        str(tmp_path),
    ]
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 2
    assert expected_text in result.output
    assert "secret" not in result.output


def test_nova_defaults_and_unused_site_filters_are_accepted(nova):
    assert (
        find_unsupported_settings(nova.parse_conf("[filter_scheduler]\navailable_filters = site.RackFilter"))
        == []
    )
