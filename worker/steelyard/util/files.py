"""Atomic file replacement."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory


def replace_file(path: Path, content: bytes, mode: int = 0o600) -> None:
    """Write `content` to `path` with permissions `mode`. A crash or a full disk leaves the old file."""
    with TemporaryDirectory(prefix=".steelyard-", dir=path.parent) as temp_directory:
        temp_path = Path(temp_directory, "content")
        with temp_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temp_path.chmod(mode)
        temp_path.replace(path)
