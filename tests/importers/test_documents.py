import json

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from steelyard.formats.fleet_file import dump_yaml, read_document, read_fleet
from steelyard.formats.yaml import load_yaml
from steelyard.messages.errors import InvalidRequest

HOST_YAML = "hosts:\n- name: a\n  inventory: {VCPU: {total: 8}}\n"


@pytest.fixture
def file_writer(tmp_path):
    def write_file(content, name="fleet.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write_file


def test_example_fleet_parses_identically_in_every_format(file_writer, request):
    path = request.config.rootpath / "examples/fleet.yaml"
    fleet, text = read_fleet(path), path.read_text()
    assert [host.inventory["VCPU"].capacity for host in fleet.hosts[:3]] == [240, 240, 120]
    as_json = json.dumps(read_document(path), indent="\t")
    for variant in (text, as_json, dump_yaml(fleet), f"---\n{text}\n---\n"):
        assert read_fleet(file_writer("\ufeff" + variant.replace("\n", "\r\n"))) == fleet


def test_yaml_1_1_implicit_scalars_parse_as_strings(file_writer):
    document = read_document(
        file_writer("on: [no, 010, '1.10', 1:30, 2027-01-04, .nan, 0x1f, 1_000]\n7: [1e3, -2, True, ~]")
    )
    assert document == {
        "on": ["no", "010", "1.10", "1:30", "2027-01-04", ".nan", "0x1f", "1_000"],
        "7": [1000.0, -2, True, None],
    }


def test_merge_key_supplies_missing_keys(file_writer):
    assert read_document(file_writer("a: &a {x: 1, y: 1}\nb: {y: 2, <<: *a}"))["b"] == {"x": 1, "y": 2}


def test_flow_style_yaml_is_not_treated_as_invalid_json(file_writer):
    assert read_document(file_writer('{"a": b}')) == {"a": "b"}


EXPONENTIAL_ALIAS_YAML = "a0: &a0 [x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)
)
DEEPLY_NESTED_ALIAS_YAML = "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(100))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("f.yaml", "# nothing\n", "the file is empty"),
        ("f.yaml", HOST_YAML + "  name: b", "line 4: duplicate key 'name'"),
        ("f.json", '{"hosts": [], "hosts": []}', "duplicate key 'hosts'"),
        ("f.json", '{"a": 1, "a": "\\u0022\\u0022"}', "duplicate key 'a'"),
        ("f.json", '{"hosts":\n[,]}', "line 2: not valid JSON"),
        ("f.json", "[" * 100_000, "nested too deeply"),
        ("f.yaml", "a: " + "[" * 100, "nested more than 64 levels"),
        ("f.yaml", DEEPLY_NESTED_ALIAS_YAML, "nested more than 64 levels"),
        ("f.yaml", EXPONENTIAL_ALIAS_YAML, "aliases expand to more than"),
        ("f.yaml", "```yaml\n" + HOST_YAML + "```", "remove the Markdown code fence"),
        ("f.json", '{"hosts": [] // none\n}', "JSON has no comments"),
        ("f.yaml", "a: &a [*a]", "*a refers to an undefined or enclosing anchor"),
        ("f.yaml", "a: !!python/name:os.system", "YAML tags are not supported"),
        ("f.yaml", "? [a]\n: 1", "a key must be a scalar"),
        ("f.yaml", "a: {<<: 1}", "<< requires a mapping"),
        ("f.yaml", HOST_YAML + "---\n" + HOST_YAML, "line 5: a second YAML document"),
        ("f.yaml", "hosts:\n\t- name: a", "use plain spaces"),
        ("f.yaml", HOST_YAML.encode("utf-16"), "save it as UTF-8"),
        ("f.yaml", HOST_YAML.encode("utf-16-le"), "save it as UTF-8"),
        ("f.json", '[{"Name": "m1.small"}]', "`steelyard import` generates one"),
        (
            "f.yaml",
            HOST_YAML.replace("name: a", "name: 1.10"),
            "hosts[0].name: Expected `str`, got `float`; put it in quotes",
        ),
        ("f.yaml", HOST_YAML + "  enabled: no", "write true or false"),
        ("f.yaml", HOST_YAML.replace("8", "010"), "write an integer"),
        ("f.yaml", HOST_YAML.replace("8", "8, reserve: 1"), "hosts[0].inventory: unknown field `reserve`"),
        ("f.yaml", HOST_YAML + "  instances: [{id: i, devices: [{id: g, core: 1}]}]", "unknown field `core`"),
        ("f.yaml", HOST_YAML.replace("name: a", "name: 'a '"), "has leading or trailing whitespace"),
        ("f.yaml", HOST_YAML + "- {name: A, inventory: {}}", "hosts[1]: A is listed twice"),
        (
            "f.yaml",
            "config: {scheduler: {max_attempt: 1}}",
            "config: scheduler: Object contains unknown field",
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_file_is_rejected_with_cause(file_writer, name, content, message):
    with pytest.raises(InvalidRequest) as exc_info:
        read_fleet(file_writer(content, name))
    assert f"{name}: " in str(exc_info.value)
    assert message in str(exc_info.value)


def test_missing_or_oversized_file_is_rejected(tmp_path):
    with pytest.raises(InvalidRequest, match="No such file"):
        read_document(tmp_path / "fleet.yaml")
    with (tmp_path / "fleet.yaml").open("wb") as file:
        file.truncate(513 * 2**20)
    with pytest.raises(InvalidRequest, match="larger than 512 MiB"):
        read_document(tmp_path / "fleet.yaml")


TEXT_STRATEGY = st.text(max_size=8) | st.sampled_from(
    ["no", "1e3", "+.5", "010", "1.10", "<<", "~", "=A1", "\x1b[2J", "\u202e"]
)
SCALAR_STRATEGY = (
    TEXT_STRATEGY
    | st.none()
    | st.booleans()
    | st.integers(-(10**18), 10**18)
    | st.floats(allow_nan=False, allow_infinity=False)
)


@seed(1)
@settings(max_examples=200, deadline=None, database=None)
@given(st.dictionaries(TEXT_STRATEGY, SCALAR_STRATEGY | st.lists(SCALAR_STRATEGY, max_size=4), max_size=4))
def test_dumped_yaml_round_trips_and_is_printable(value):
    text = dump_yaml(value)
    assert load_yaml(text) == value
    assert text.replace("\n", "").isprintable()
