import pytest

from steelyard.messages.errors import InvalidRequest
from steelyard.openstack.nova_conf import NovaConf, build_scheduler_config


def parse_conf(*texts):
    conf = NovaConf()
    for text in texts:
        conf.add_source(text, "nova.conf")
    return conf


@pytest.fixture
def sample_conf(request):
    return NovaConf.from_files(request.config.rootpath / "examples/openstack/nova.conf")


def test_sample_is_parsed_by_oslo_config_rules(sample_conf):
    assert sample_conf.get_float("FILTER_scheduler", "ram_weight_multiplier") == 2.0
    assert sample_conf.get_int("scheduler", "workers") == 4
    assert sample_conf.get_int("scheduler", "max_placement_results", 1000) is None
    assert sample_conf.get_int("scheduler", "absent", 7) == 7
    assert sample_conf.get_bool("filter_scheduler", "shuffle_best_same_weighed_hosts") is True
    assert len(sample_conf.get_all_values("filter_scheduler", "available_filters")) == 2
    assert len(sample_conf.get_list("filter_scheduler", "enabled_filters")) == 10
    assert sample_conf.get_value("vnc", "novncproxy_base_url") == "https://192.0.2.5:6080/vnc_auto.html"
    assert sample_conf.get_value("keystone_authtoken", "password") == "CHANGE$ME"
    assert sample_conf.get_value("vnc", "my_ip") is None
    assert sample_conf.get_value("default", "my_ip") is None
    assert sample_conf.list_keys("oslo_concurrency") == ["lock_path"]
    assert "CHANGE" not in repr(sample_conf)


def test_later_file_overrides_and_references_cross_sections():
    conf = parse_conf("[a]\nx = 1\n[b]\ny = ${a.x} \\$x $unset", "[A]\nx = 2")
    assert conf.get_value("b", "y") == "2 $x $unset"


def test_sample_converts_to_config(sample_conf):
    config, notes = build_scheduler_config(sample_conf)
    assert config == {
        "scheduler": {"scoring": "nova", "max_attempts": 5},
        "filter_scheduler": {
            "ram_weight_multiplier": 2.0,
            "cpu_weight_multiplier": 0.5,
            "disk_weight_multiplier": 0.0,
            "io_ops_weight_multiplier": -2.0,
            "host_subset_size": 2,
            "max_instances_per_host": 80,
        },
        "metrics": {
            "weight_setting": "cpu.percent=-1.0, cpu.iowait.percent=-0.5",
            "weight_multiplier": 1.0,
            "required": False,
            "weight_of_unavailable": -100.0,
        },
    }
    assert notes == []


def test_limit_applies_only_if_its_filter_is_enabled():
    conf = parse_conf("[filter_scheduler]\nenabled_filters = IoOpsFilter\nmax_instances_per_host = 9")
    assert build_scheduler_config(conf) == (
        {"scheduler": {"scoring": "nova"}, "filter_scheduler": {"max_io_ops_per_host": 8}},
        [],
    )


def test_unsupported_settings_are_noted_without_leaking_password(importer):
    text = (
        "[filter_scheduler]\nenabled_filters = ComputeFilter,\n  password = hunter2\n"
        "weight_classes = nova.scheduler.weights.ram.RAMWeigher, site.Weigher\n"
        "[metrics]\nweight_setting = a=1,\n  password = hunter2\n"
        "[scheduler]\nquery_placement_for_routed_network_aggregates = on"
    )
    _, config, notes = importer(conf=text)
    assert config["filter_scheduler"] == {"weight_classes": ["nova.scheduler.weights.ram.RAMWeigher"]}
    assert "site.Weigher" in notes
    assert "(not a valid name), query_placement_for_routed_network_aggregates" in notes
    assert "hunter2" not in repr((config, notes))


EXPONENTIAL_REFERENCES = "".join(f"v{n + 1} = {f'$v{n} ' * 50}\n" for n in range(15))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[a]\nhunter2", "line 2 is not `key = value`"),
        ("[a\nx = 1", "line 1 is not `key = value`"),
        ("password = hunter2", "line 1 comes before any"),
        ("[a]\n\n  password = hunter2", "line 3 is indented"),
        ("[scheduler]\nmax_attempts = 2 # hunter2", "line 2: max_attempts must be a whole number; a comment"),
        ("[scheduler]\npassword = hunter2\nmax_attempts = $password", "must be a whole number"),
        ("[scheduler]\nmax_attempts = $max_attempts", "references loop"),
        (f"[scheduler]\nv0 = hunter2\n{EXPONENTIAL_REFERENCES}max_attempts = $v15", "grow too long"),
        ("[filter_scheduler]\nram_weight_multiplier = nan", "must be a number"),
        ("[filter_scheduler]\npci_weight_multiplier = -1", "pci_weight_multiplier"),
    ],
    ids=lambda value: value[:30],
)
def test_error_includes_location_but_not_value(text, message):
    with pytest.raises(InvalidRequest, match=message) as exc_info:
        build_scheduler_config(parse_conf(text))
    assert "hunter2" not in f"{exc_info.value} {exc_info.value.__context__}"
