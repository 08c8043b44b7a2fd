"""Registers functions that numba compiles to machine instructions. Importing this module imports numba."""
# mypy: disable-error-code="no-untyped-call, import-untyped"

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from numba import types
from numba.extending import lower_builtin, type_callable

from steelyard.util import pointers


def register_primitive(function: Callable[..., Any], signature: Any, emit_code: Callable[..., Any]) -> None:
    """Compile each call of `function` to `emit_code(builder, result_type, *arguments)`, in place."""

    def get_call_type(*_: Any) -> Any:
        return signature

    get_call_type.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    type_callable(function)(lambda _: get_call_type)
    lower_builtin(function, *signature.args)(
        lambda context, builder, _, arguments: emit_code(
            builder, context.get_value_type(signature.return_type), *arguments
        )
    )


@cache
def register_pointer_casts() -> None:
    for function, item_type in (
        (pointers.to_float_pointer, types.float64),
        (pointers.to_int_pointer, types.int64),
        (pointers.to_byte_pointer, types.uint8),
    ):
        register_primitive(
            function,
            types.CPointer(item_type)(types.int64),
            lambda builder, pointer_type, address: builder.inttoptr(address, pointer_type),
        )
