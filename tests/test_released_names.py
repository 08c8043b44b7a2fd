"""No name that a release published may disappear. Additions are allowed."""

import json
from pathlib import Path

import pytest

from tests.released_names import COLLECTORS

CHECKOUT = Path(__file__).parent.parent
RELEASED_NAMES = json.loads(Path(__file__).with_name("released_names.json").read_text())


@pytest.mark.parametrize("surface", RELEASED_NAMES)
def test_released_names_still_exist(surface):
    expected = set(RELEASED_NAMES[surface])
    assert expected
    assert sorted(expected - set(COLLECTORS[surface](CHECKOUT))) == []
