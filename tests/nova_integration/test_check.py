"""`--check`, and startup with invalid settings."""

import json
import subprocess

import pytest

from tests.benchmarks import nova_peer as peer
from tests.benchmarks.nova_schedulers import STEELYARD_COMMAND, build_config_options
from tests.nova_integration import heterogeneous_hosts as fleet

FLAVORS = {
    "plain": {},
    "pinned": {"hw:cpu_policy": "dedicated"},
    "a100": {"pci_passthrough:alias": "a100:1"},
    "odd": {"hw:numa_nodes": "2"},
    "limits": {"capabilities:limits": "1"},
    "vgpu": {"resources:VGPU": "1"},
}


@pytest.fixture
def steelyard(stack, conductor):
    def run_command(config, *options):
        command = [STEELYARD_COMMAND, "nova-scheduler", *build_config_options(stack, config), *options]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    return run_command


def test_check_lists_unsupported_features_and_consumes_no_messages(stack, steelyard):
    from amqp import Message

    assert steelyard("", "--check").returncode == 0
    for flavor_id, (name, extra_specs) in enumerate(FLAVORS.items(), 1):
        fleet.insert_row(
            stack, "nova_api.flavors", id=flavor_id, flavorid=name, name=name, vcpus=1, memory_mb=512, swap=0
        )
        for key, value in extra_specs.items():
            fleet.insert_row(stack, "nova_api.flavor_extra_specs", flavor_id=flavor_id, key=key, value=value)
    with peer.connect_broker(stack) as broker:
        channel = broker.channel()
        channel.queue_declare("scheduler", auto_delete=False)
        channel.basic_publish(Message("waiting"), routing_key="scheduler")
        config = "[filter_scheduler]\nenabled_filters = ComputeCapabilitiesFilter,RackFilter"
        json_result, text_result = steelyard(config, "--check", "--json"), steelyard(config, "--check")
        assert channel.queue_purge("scheduler") == 1
    report = json.loads(json_result.stdout)
    assert report["refused_settings"] == ["the filter RackFilter"]
    assert report["refused_flavors"].keys() == {"odd", "limits"}
    assert (report["flavors"], report["hosts"], report["usable_hosts"]) == (
        len(FLAVORS),
        fleet.HOST_COUNT,
        fleet.HOST_COUNT - 3,
    )
    assert report["sources"][0] == str(stack.nova_conf)
    assert json_result.returncode == text_result.returncode == 1
    assert "2 of 6 flavors would be refused" in text_result.stdout


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("[DEFAULT]\ntransport_url = rabbit://peer:secret@127.0.0.1:{amqp}/", "RabbitMQ"),
        (
            "[api_database]\nconnection = mysql+pymysql://peer:secret@127.0.0.1:{mariadb}/nova_api",
            "error 1045",
        ),
        ("[placement]\ntoken = secret", "Placement responded with status 403"),
    ],
)
def test_wrong_password_aborts_startup_and_is_not_printed(stack, steelyard, config, cause):
    result = steelyard(config.format(amqp=stack.get_port("amqp"), mariadb=stack.get_port("mariadb")))
    assert result.returncode == 4
    assert cause in result.stderr
    assert "secret" not in result.stderr
    assert "Traceback" not in result.stderr
