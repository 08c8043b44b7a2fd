"""Persists the id of the fleet that a host belongs to.

After a total data loss, workers use this id to distinguish an emptied store from a first start.
"""

import os
from pathlib import Path
from tempfile import TemporaryFile

from steelyard.messages import limits
from steelyard.messages.errors import InvalidRequest
from steelyard.util.files import replace_file
from steelyard.util.retry import FailureLogger


class FleetId:
    """An in-memory fleet id."""

    value: str | None = None

    def set_value(self, fleet_id: str) -> None:
        self.value = fleet_id


class PersistentFleetId(FleetId):
    """A fleet id that is also saved in `directory`."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / "fleet-id"
        self._failure_logger = FailureLogger.for_operation("saving the fleet's id")
        try:
            directory.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=directory).close()
            text = self._path.read_text("utf-8", "replace").strip() if self._path.exists() else ""
        except OSError as error:
            raise InvalidRequest(f"cannot save the fleet's id in {directory}: {error.strerror}") from None
        if len(text) > limits.NAME_LENGTH:
            raise InvalidRequest(f"{self._path} holds no fleet id; delete it to rejoin the fleet")
        self.value = self._saved_value = text or None

    def set_value(self, fleet_id: str) -> None:
        super().set_value(fleet_id)
        if fleet_id == self._saved_value:
            return
        try:
            replace_file(self._path, f"{fleet_id}\n".encode())
        except OSError as error:
            self._failure_logger.log_failure(str(error))
        else:
            self._saved_value = fleet_id
            self._failure_logger.log_recovery()


def get_default_state_directory() -> Path:
    if systemd_directories := os.environ.get("STATE_DIRECTORY"):
        return Path(systemd_directories.split(":")[0])
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "steelyard"
