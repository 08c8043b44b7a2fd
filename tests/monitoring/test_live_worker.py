"""A real worker's endpoints, and the dashboard and rules against what a real Prometheus scrapes from it."""

import json
import re
import socket
import subprocess
import sys
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

import steelyard
from steelyard.util.version import get_build_type, get_version
from tests.support import Process, Redis, Stack, allocate_port, build_clean_env, wait_until

ROOT = Path(__file__).parents[2]
MONITORING_DIRECTORY = ROOT / "ops" / "monitoring"
FLAVORS = [
    {"name": "small", "resources": {"VCPU": 2}},
    {"name": "too-large", "resources": {"VCPU": 33}},
    {"name": "gpu", "resources": {"VCPU": 1}, "devices": [{"count": 1}]},
]
SPECIAL_CHARACTER_POOL_NAME = 'ceph "a"\\\nsteelyard_ready 0'


def send_http_request(port, path, method="GET"):
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        connection.request(method, path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    except ConnectionError:
        return None, ""
    finally:
        connection.close()


def fetch_samples(port):
    families = text_string_to_metric_families(send_http_request(port, "/metrics")[1])
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def generate_traffic(client, instances):
    client.select_destinations(instances=instances, resources={"VCPU": 2, "DISK_GB": 10})
    with pytest.raises(steelyard.NoValidHost):
        client.select_destinations(instances=("huge",), resources={"VCPU": 999})


@pytest.fixture(scope="module")
def port(module_stack):
    port = allocate_port()
    module_stack.create_worker("--metrics-port", str(port)).start()
    pool = {
        "name": SPECIAL_CHARACTER_POOL_NAME,
        "kind": "storage",
        "hosts": ["h1", "h2"],
        "inventory": {"DISK_GB": {"total": 9000}},
    }
    with steelyard.blocking(module_stack.amqp_url) as client:
        client.set_config(
            config={"pools": [pool], "flavors": FLAVORS, "scheduler": {"host_down_after_s": 3600}}
        )
        host = {"inventory": {"VCPU": {"total": 32}}, "instances": [{"id": "twice", "resources": {}}]}
        gpus = [
            {"id": str(index), "model": "A100", "memory_mb": 100, "used_memory_mb": 10, "healthy": index > 0}
            for index in range(3)
        ]
        client.report_host(name="h1", zone="az1", devices=gpus, **host)
        client.report_host(name="h2", zone="az2", **host)
        client.set_host(name="h3", create=True, enabled=False)
        generate_traffic(client, ("a", "b", "c"))
    wait_until(
        lambda: ("steelyard_flavor_remaining", "gpu") in fetch_samples(port), "the last flavor's count"
    )
    return port


def test_metrics_reflect_calls_and_fleet_state(port):
    expected = {
        ("steelyard_calls_total", "select_destinations", "ok"): 1,
        ("steelyard_calls_total", "select_destinations", "NoValidHost"): 1,
        ("steelyard_calls_total", "release", "Unavailable"): 0,
        ("steelyard_refusals_total", "resource"): 1,
        ("steelyard_instances_placed_total",): 3,
        ("steelyard_call_duration_seconds_count",): 6,
        ("steelyard_ready",): 1,
        ("steelyard_fleet_lost",): 0,
        ("steelyard_hosts",): 3,
        ("steelyard_hosts_up",): 2,
        ("steelyard_hosts_disabled",): 1,
        ("steelyard_instances",): 5,
        ("steelyard_instances_duplicated",): 1,
        ("steelyard_zone_capacity", "VCPU", "az1"): 32,
        ("steelyard_devices", "A100"): 3,
        ("steelyard_devices_unhealthy", "A100"): 1,
        ("steelyard_devices_available", "A100"): 2,
        ("steelyard_devices_unused", "A100"): 2,
        ("steelyard_device_capacity", "A100", "memory_mb"): 200,
        ("steelyard_device_used", "A100", "memory_mb"): 20,
        ("steelyard_flavor_remaining", "small"): 29,
        ("steelyard_flavor_remaining", "too-large"): 0,
        ("steelyard_flavor_remaining", "gpu"): 2,
        ("steelyard_build_info", get_build_type(), get_version()): 1,
        ("steelyard_resource_capacity", "VCPU"): 64,
        ("steelyard_resource_used", "VCPU"): 6,
        ("steelyard_pool_used", SPECIAL_CHARACTER_POOL_NAME, "DISK_GB"): 30,
    }
    samples = fetch_samples(port)
    assert {key: samples.get(key) for key in expected} == expected


def test_doctor_names_the_hosts_of_a_duplicated_instance(port, module_stack):
    command = [sys.executable, "-m", "steelyard", "doctor", "--json"]
    output = subprocess.run(command, env=build_clean_env(module_stack.env), capture_output=True).stdout
    [finding] = [finding for finding in json.loads(output)["findings"] if finding["check"] == "duplicates"]
    assert finding["level"] == "warning"
    assert "twice on h1, h2" in finding["detail"]


def test_metrics_pass_promtool_check(port):
    text = send_http_request(port, "/metrics")[1]
    result = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_alert_rules_and_docs_reference_only_exported_metrics(port):
    exported_metrics = set(
        re.findall(r"^# TYPE (steelyard_\w+)", send_http_request(port, "/metrics")[1], re.MULTILINE)
    )
    rule_metrics = set(re.findall(r"steelyard_\w+", (MONITORING_DIRECTORY / "alerts.yaml").read_text()))
    assert rule_metrics <= {name for name, *_ in fetch_samples(port)}
    documented_metrics = set(re.findall(r"`(steelyard_\w+)", (ROOT / "docs" / "monitoring.md").read_text()))
    assert documented_metrics == exported_metrics


def test_caller_supplied_values_create_no_new_series(port, module_stack):
    initial_series = fetch_samples(port).keys()
    with steelyard.blocking(module_stack.amqp_url) as client:
        for index in range(5):
            with suppress(steelyard.NoValidHost):
                client.select_destinations(instances=("x",), project=f"p{index}", resources={f"C{index}": 1})
    assert fetch_samples(port).keys() == initial_series


def test_every_panel_of_the_dashboard_has_data(port, module_stack, tmp_path):
    scrape_config = {"job_name": "steelyard", "static_configs": [{"targets": [f"127.0.0.1:{port}"]}]}
    config = {"global": {"scrape_interval": "200ms"}, "scrape_configs": [scrape_config]}
    (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump(config))
    prometheus_port = allocate_port()
    command = ["prometheus", f"--config.file={tmp_path}/prometheus.yaml"]

    def has_data(query):
        query = query.replace("$job", "steelyard").replace("$__rate_interval", "5m")
        status, body = send_http_request(prometheus_port, f"/api/v1/query?{urlencode({'query': query})}")
        return status == 200 and bool(json.loads(body)["data"]["result"])

    with Process([*command, f"--web.listen-address=127.0.0.1:{prometheus_port}"]):
        wait_until(lambda: has_data("steelyard_ready"), "the first scrape")
        with steelyard.blocking(module_stack.amqp_url) as client:
            generate_traffic(client, ("d",))
        wait_until(lambda: has_data("rate(steelyard_instances_placed_total[5m]) > 0"), "a later scrape")
        panels = json.loads((MONITORING_DIRECTORY / "dashboard.json").read_text())["panels"]
        queries = [target["expr"] for panel in panels for target in panel["targets"]]
        assert [query for query in queries if not has_data(query)] == []


@pytest.mark.parametrize("payload", [b"", b"\xff\x00\r\n\r\n", b"GET /" + b"a" * 100_000], ids=len)
def test_server_tolerates_malformed_http_request(port, module_stack, payload):
    with socket.create_connection(("127.0.0.1", port)) as connection, suppress(ConnectionError):
        connection.sendall(payload)
    assert send_http_request(port, "/nothing")[0] == 404
    assert send_http_request(port, "/readyz?verbose", "HEAD") == (200, "")
    assert "Traceback" not in module_stack.workers[0].log


def test_port_in_use_exits_with_error_message(port, module_stack):
    second_worker = module_stack.create_worker("--metrics-port", str(port)).spawn_process()
    assert second_worker.wait() == 2
    assert f"cannot serve metrics on 127.0.0.1:{port}" in second_worker.log


def test_without_its_store_a_worker_is_alive_but_not_ready(broker):
    port = allocate_port()
    with Redis() as redis, Stack(broker, redis.url) as stack:
        stack.create_worker("--metrics-port", str(port)).start()
        assert send_http_request(port, "/readyz")[0] == 200
        redis.stop()
        wait_until(lambda: send_http_request(port, "/readyz")[0] == 503, "the worker to notice")
        assert send_http_request(port, "/livez")[0] == 200
        samples = fetch_samples(port)
        assert samples["steelyard_ready",] == 0 < samples["steelyard_store_errors_total",]
        redis.start()
        wait_until(lambda: send_http_request(port, "/readyz")[0] == 200, "the worker to recover")
