"""Lets a TieredFunction read any number of arrays by address. The caller keeps them alive and checks bounds.

These are the interpreted forms; jit_primitives.py has the compiled ones.
"""

import ctypes
from typing import Any

from numpy.typing import NDArray

Pointer = Any


def get_address(array: NDArray[Any]) -> int:
    """Raise TypeError unless `array` is contiguous. This is several times faster than `array.ctypes`."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array)) if len(array) else 0


def to_float_pointer(address: int) -> Pointer:
    return ctypes.cast(int(address), ctypes.POINTER(ctypes.c_double))


def to_int_pointer(address: int) -> Pointer:
    return ctypes.cast(int(address), ctypes.POINTER(ctypes.c_int64))


def to_byte_pointer(address: int) -> Pointer:
    return ctypes.cast(int(address), ctypes.POINTER(ctypes.c_uint8))
