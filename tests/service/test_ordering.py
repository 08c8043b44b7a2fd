import pytest

from steelyard.service.ordering import group_calls_by_size
from tests.service.conftest import create_message


def create_call(spec):
    """`sa1` selects a host for instance a with 1 VCPU, `ra` releases a, `h` is a heartbeat, `g` a query."""
    match spec[0]:
        case "s":
            call = "select_destinations", {"instances": [spec[1]], "resources": {"VCPU": int(spec[2])}}
        case "r":
            call = "release", {"instances": [spec[1]]}
        case code:
            call = "heartbeat" if code == "h" else "get_host", {"name": "a"}
    return create_message(call, routing_key="host.a" if spec == "h" else "rpc.admin").calls[0]


@pytest.mark.parametrize(
    ("input_order", "expected_order"),
    [
        ("sa1 sb2 h sc1 rd se2", "h rd sa1 sc1 sb2 se2"),
        ("sa1 ra sa2 sb1", "sa1 ra sa2 sb1"),
        ("sa1 sb2 g sc1", "sa1 sb2 g sc1"),
    ],
)
def test_calls_are_grouped_by_size_without_reordering_dependent_calls(input_order, expected_order):
    spec_by_call = {create_call(spec): spec for spec in input_order.split()}
    assert [spec_by_call[call] for call in group_calls_by_size(list(spec_by_call))] == expected_order.split()
