"""Finds the files and environment variables from which nova-scheduler reads its options."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from steelyard.messages.errors import InvalidRequest
from steelyard.openstack.oslo_config import NovaConf

_BASE_NAMES = ("nova", "nova-scheduler")


class ConfigPath(NamedTuple):
    """The value of one `--config-file` or `--config-dir`."""

    path: Path
    is_directory: bool


def load_scheduler_conf(paths: Sequence[ConfigPath]) -> NovaConf:
    """Read the options as oslo.config does: default locations, `paths` in order, then the environment.

    The default files apply unless `paths` has a file, and the default directories unless it has a directory.
    """
    default_paths = [
        ConfigPath(path, is_directory)
        for suffix, is_directory in ((".conf", False), (".conf.d", True))
        if all(given.is_directory != is_directory for given in paths)
        for path in _find_default_paths(suffix)
    ]
    files = [file for path in (*default_paths, *paths) for file in _list_files(path)]
    if not files:
        raise InvalidRequest("no nova.conf in ~/.nova, ~, /etc/nova or /etc: give --config-file")
    conf = NovaConf.from_files(*files)
    conf.add_environment(os.environ)
    return conf


def list_search_directories() -> list[Path]:
    snap_directories = [
        Path(root, "etc/nova") for name in ("SNAP_COMMON", "SNAP") if (root := os.environ.get(name))
    ]
    return [Path.home() / ".nova", Path.home(), Path("/etc/nova"), Path("/etc"), *snap_directories]


def _find_default_paths(suffix: str) -> Iterable[Path]:
    """Yield, for each base name, its first occurrence in the search directories."""
    for name in _BASE_NAMES:
        candidates = (directory / f"{name}{suffix}" for directory in list_search_directories())
        if path := next(filter(os.path.exists, candidates), None):
            yield path


def _list_files(config_path: ConfigPath) -> list[Path]:
    path = config_path.path.expanduser()
    if not config_path.is_directory:
        return [path]
    try:
        return sorted(file for file in path.iterdir() if file.match("[!.]*.conf"))
    except OSError as error:
        raise InvalidRequest(f"{path}: {error.strerror}") from None
