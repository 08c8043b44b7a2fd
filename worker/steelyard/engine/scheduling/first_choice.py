"""A random source that makes a selection deterministic: of equal hosts, the lowest row wins."""

from random import Random
from typing import Final


class _FirstChoice(Random):
    def random(self) -> float:
        return 0.0


FIRST_CHOICE: Final = _FirstChoice()
