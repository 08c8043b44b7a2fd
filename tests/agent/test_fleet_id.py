from pathlib import Path
from unittest.mock import Mock

import pytest

from steelyard.agent.fleet_id import PersistentFleetId, get_default_state_directory
from steelyard.messages.errors import InvalidRequest


def test_id_is_persisted_and_can_be_replaced(tmp_path):
    state_directory = tmp_path / "state" / "steelyard"
    assert PersistentFleetId(state_directory).value is None
    for fleet_id in ("first", "second"):
        PersistentFleetId(state_directory).set_value(fleet_id)
        assert PersistentFleetId(state_directory).value == fleet_id
    assert [path.name for path in state_directory.iterdir()] == ["fleet-id"]


def test_failed_write_preserves_file_and_is_retried(tmp_path, monkeypatch):
    fleet_id = PersistentFleetId(tmp_path)
    fleet_id.set_value("first")
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", Mock(side_effect=OSError("no space left")))
        fleet_id.set_value("second")
    assert (fleet_id.value, PersistentFleetId(tmp_path).value) == ("second", "first")
    fleet_id.set_value("second")
    assert PersistentFleetId(tmp_path).value == "second"


def test_invalid_state_directory_is_rejected_at_startup(tmp_path):
    (tmp_path / "fleet-id").write_text("x" * 300)
    with pytest.raises(InvalidRequest, match="holds no fleet id"):
        PersistentFleetId(tmp_path)
    with pytest.raises(InvalidRequest, match="cannot save the fleet's id"):
        PersistentFleetId(tmp_path / "fleet-id" / "below")


@pytest.mark.parametrize(
    ("env", "expected_directory"),
    [
        ({"STATE_DIRECTORY": "/var/lib/a:/var/lib/b", "XDG_STATE_HOME": "/x"}, "/var/lib/a"),
        ({"XDG_STATE_HOME": "/x"}, "/x/steelyard"),
        ({"HOME": "/home/u"}, "/home/u/.local/state/steelyard"),
    ],
)
def test_default_directory(monkeypatch, env, expected_directory):
    for name, value in ({"STATE_DIRECTORY": "", "XDG_STATE_HOME": ""} | env).items():
        monkeypatch.setenv(name, value)
    assert get_default_state_directory() == Path(expected_directory)
