"""Suggestions for a misspelled name."""

from collections.abc import Collection
from difflib import get_close_matches


def format_suggestions(requested_name: str, known_names: Collection[str]) -> str:
    """Return a clause for an error: all `known_names` if few, else the nearest to `requested_name`."""
    if len(known_names) <= 10:
        return f"it has {', '.join(known_names) or 'none'}"
    return f"the nearest are {', '.join(get_close_matches(requested_name, known_names, cutoff=0))}"
