"""Tiered execution of numba functions.

Loading numba takes half a second, more than a small command needs in total. So a process interprets
these functions until that has cost about as much, or until `compile_functions` is called.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Final

lazy import numba

_MAX_INTERPRETED_SECONDS: Final = 0.6


class TieredFunction:
    """`call` is `function` at first, and later its compiled form. Both must give the same results.

    `get_signature` returns the numba types of the parameters, or a string that names them.
    The compiled form skips numba's type dispatch, which takes a microsecond, so the caller validates arrays.
    """

    def __init__(self, function: Callable[..., Any], get_signature: Callable[[], Any]) -> None:
        self.call = self.function = function
        self._get_signature = get_signature
        _runtime.functions.append(self)
        if _runtime.is_compiled:
            self.compile()

    def compile(self) -> None:
        dispatcher = numba.njit(error_model="numpy")(self.function)
        # Raised if no cache directory is writable. Every process then compiles.
        with suppress(RuntimeError):
            dispatcher.enable_caching()
        self.call = dispatcher.compile(self._get_signature())
        dispatcher.disable_compile()
        # It owns the machine code of `call`.
        self._dispatcher = dispatcher


class _Runtime:
    def __init__(self) -> None:
        self.functions: list[TieredFunction] = []
        self.is_compiled = False
        self.interpreted_seconds = 0.0


_runtime: Final = _Runtime()


def compile_functions() -> None:
    """Compile every TieredFunction, or load it from numba's cache. Later calls do nothing."""
    if not _runtime.is_compiled:
        for function in _runtime.functions:
            function.compile()
        _runtime.is_compiled = True


def is_compiled() -> bool:
    return _runtime.is_compiled


def record_work(interpreted_seconds: float) -> None:
    """Call it before a TieredFunction, with an estimate of the time that the interpreter would need."""
    if not _runtime.is_compiled:
        _runtime.interpreted_seconds += interpreted_seconds
        if _runtime.interpreted_seconds > _MAX_INTERPRETED_SECONDS:
            compile_functions()
