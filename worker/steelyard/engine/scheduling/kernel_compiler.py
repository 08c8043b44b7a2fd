"""The numba types and intrinsics that kernel.py needs. Importing this module imports numba.

numba validates its cache against the text of kernel.py alone, so change that file along with this one.
"""
# mypy: disable-error-code="no-untyped-call, import-untyped"

import inspect
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.extending import register_jitable

from steelyard.engine.scheduling import kernel
from steelyard.engine.state.columns import BLOCK_SIZE
from steelyard.util.jit_primitives import register_pointer_casts, register_primitive

_TABLES = tuple(numba.from_dtype(dtype)[::1] for dtype in (kernel.PLAN, kernel.TERM, kernel.OPERAND))
# For each entry point, the parameters after the three tables.
_PARAMETER_TYPES: dict[Callable[..., Any], tuple[Any, ...]] = {
    kernel.rank_hosts: (types.boolean[::1], types.int64, types.int64),
    kernel.describe_selection: (types.int64,) * 4,
    kernel.find_extreme_rows: (types.int64,) * 2,
    kernel.find_tied_host: (types.float64, types.int64),
    kernel.compute_scores: (types.intp[::1],),
    kernel.compute_weights: (),
}


def get_signature(entry_point: Callable[..., Any]) -> tuple[Any, ...]:
    """Make the kernel's helpers known to numba, and return the parameter types of `entry_point`."""
    _register_helpers()
    return (*_TABLES, *_PARAMETER_TYPES[entry_point])


@cache
def _register_helpers() -> None:
    integer, double = types.int64, types.float64
    register_pointer_casts()
    register_primitive(kernel.allocate_block, types.CPointer(double)(), _emit_stack_allocation)
    register_primitive(kernel.get_larger, double(double, double), _emit_maximum)
    register_primitive(kernel.count_bits, integer(integer), lambda builder, _, bits: builder.ctpop(bits))
    register_primitive(
        kernel.count_rows, integer(integer), lambda _, result_type, bits: result_type(BLOCK_SIZE)
    )
    register_primitive(
        kernel.find_lowest_bit,
        integer(integer),
        lambda builder, _, bits: builder.cttz(bits, ir.IntType(1)(0)),
    )
    register_primitive(kernel.pack_flags, integer(types.CPointer(types.uint8)), _emit_flag_packing)
    register_primitive(
        kernel.select_at_least, integer(types.CPointer(double), integer, double), _emit_comparison
    )
    register_primitive(
        kernel.find_signed_maximum, double(types.CPointer(double), integer, double), _emit_masked_maximum
    )
    for name, function in inspect.getmembers(kernel, inspect.isfunction):
        if name in ("_find_top_hosts", "_sort_heap"):
            register_jitable(error_model="numpy")(function)
        elif name.startswith("_"):
            # These helpers allocate nothing, so they need no reference counting.
            register_jitable(error_model="numpy", forceinline=True, _nrt=False)(function)


def _emit_stack_allocation(builder: Any, _: Any) -> Any:
    """Stack memory cannot overlap a column, so LLVM needs no overlap check before a vector loop."""
    with builder.goto_entry_block():
        return builder.alloca(ir.DoubleType(), BLOCK_SIZE)


def _emit_maximum(builder: Any, double: Any, left: Any, right: Any) -> Any:
    """LLVM vectorizes a reduction over `llvm.maxnum`, but not one over numba's `max`."""
    function = builder.module.declare_intrinsic(
        "llvm.maxnum", [double], ir.FunctionType(double, [double] * 2)
    )
    return builder.call(function, [left, right], fastmath=("nnan", "nsz"))


def _emit_flag_packing(builder: Any, integer: Any, flags: Any) -> Any:
    vector = _emit_block_load(builder, flags, ir.IntType(8))
    return builder.bitcast(builder.icmp_unsigned("!=", vector, vector.type(None)), integer)


def _emit_comparison(builder: Any, integer: Any, values: Any, bits: Any, minimum: Any) -> Any:
    vector = _emit_block_load(builder, values, minimum.type)
    passes = builder.fcmp_ordered(">=", vector, _emit_broadcast(builder, minimum))
    # The empty assembly hides the bits' origin. LLVM would otherwise unpack `bits` into 64 lanes, one by one.
    passing_bits = builder.asm(
        ir.FunctionType(integer, [integer]), "", "=r,0", [builder.bitcast(passes, integer)], False
    )
    return builder.and_(bits, passing_bits)


def _emit_masked_maximum(builder: Any, double: Any, values: Any, bits: Any, sign: Any) -> Any:
    vector = builder.fmul(_emit_block_load(builder, values, double), _emit_broadcast(builder, sign))
    bit_vector = _emit_broadcast(builder, bits)
    offsets = bit_vector.type([1 << offset for offset in range(BLOCK_SIZE)])
    is_excluded = builder.icmp_unsigned("==", builder.and_(bit_vector, offsets), bit_vector.type(None))
    vector = builder.select(is_excluded, _emit_broadcast(builder, double(-math.inf)), vector)
    function_type = ir.FunctionType(double, [vector.type])
    function = builder.module.declare_intrinsic(
        f"llvm.vector.reduce.fmax.v{BLOCK_SIZE}f64", fnty=function_type
    )
    return builder.call(function, [vector], fastmath=("nnan", "nsz"))


def _emit_block_load(builder: Any, pointer: Any, item_type: Any) -> Any:
    return builder.load(builder.bitcast(pointer, ir.VectorType(item_type, BLOCK_SIZE).as_pointer()), align=1)


def _emit_broadcast(builder: Any, value: Any) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, BLOCK_SIZE)(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), BLOCK_SIZE)([0] * BLOCK_SIZE))
