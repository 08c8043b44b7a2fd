"""The kernel's entry points, interpreted or compiled. ranking.py validates their arrays."""

from collections.abc import Callable
from typing import Any, Final

from steelyard.engine.scheduling import kernel
from steelyard.util.jit import TieredFunction
lazy from steelyard.engine.scheduling.kernel_compiler import get_signature


def _wrap_entry_point(entry_point: Callable[..., Any]) -> TieredFunction:
    return TieredFunction(entry_point, lambda: get_signature(entry_point))


RANK_HOSTS: Final = _wrap_entry_point(kernel.rank_hosts)
DESCRIBE_SELECTION: Final = _wrap_entry_point(kernel.describe_selection)
FIND_EXTREME_ROWS: Final = _wrap_entry_point(kernel.find_extreme_rows)
FIND_TIED_HOST: Final = _wrap_entry_point(kernel.find_tied_host)
COMPUTE_SCORES: Final = _wrap_entry_point(kernel.compute_scores)
COMPUTE_WEIGHTS: Final = _wrap_entry_point(kernel.compute_weights)
