"""Validation errors name the field and the valid choices."""

import pytest

from steelyard.messages.codec import convert_value
from steelyard.messages.config import Config
from steelyard.messages.errors import InvalidRequest
from steelyard.messages.placing import SelectDestinations

REQUEST = {"instances": ["vm"], "resources": {"VCPU": 1}}


@pytest.mark.parametrize(
    ("value", "result_type", "pattern"),
    [
        (
            {"tags": [{"name": "ssd", "default": "PREFER"}]},
            Config,
            r"^tags\[0\]\.default: .*'PREFER'; expected one of avoid, exclude, none, prefer$",
        ),
        (
            REQUEST | {"tags": {"ssd": "like"}},
            SelectDestinations,
            r"^tags\.ssd: .*expected one of .*require$",
        ),
        ({"scheduler": {"claim_ttl": 60}}, Config, r"^scheduler: .*`claim_ttl`; .*claim_ttl_s"),
        (REQUEST | {"force_host": ["a"]}, SelectDestinations, r"`force_host`; .*force_hosts"),
    ],
)
def test_error_lists_the_valid_choices(value, result_type, pattern):
    with pytest.raises(InvalidRequest, match=pattern):
        convert_value(value, result_type)
