"""The installed version, and whether it is the build that mypyc compiled."""

from importlib import metadata
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path


def get_version() -> str:
    return metadata.version("steelyard")


def get_build_type() -> str:
    """Return "compiled" or "interpreted", without importing the engine."""
    module_path = Path(__file__).parents[1] / "engine" / "state" / "fleet"
    return "compiled" if module_path.with_suffix(EXTENSION_SUFFIXES[0]).exists() else "interpreted"
