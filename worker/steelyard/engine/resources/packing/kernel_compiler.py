"""Prepares numba for kernel.py. Importing this module imports numba."""
# mypy: disable-error-code="no-untyped-call"

import inspect

from numba.extending import register_jitable

from steelyard.engine.resources.packing import kernel
from steelyard.util.jit_primitives import register_pointer_casts


def get_signature() -> str:
    """Make the kernel's helpers known to numba, and return the signature of `fill_costs`."""
    register_pointer_casts()
    for name, function in inspect.getmembers(kernel, inspect.isfunction):
        if name.startswith("_"):
            # Only `_select_nodes` allocates, and so needs reference counting.
            register_jitable(error_model="numpy", forceinline=True, _nrt=name == "_select_nodes")(function)
    return "void(f8[:, ::1], f8[::1], i8[:, ::1], i8[:], f8[:, :, ::1], f8[:, ::1])"
