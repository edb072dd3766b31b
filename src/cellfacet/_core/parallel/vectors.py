"""Arrays and arithmetic that fit the processor's vector registers."""

from math import prod
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload
from numpy.typing import DTypeLike

# Bytes in a cache line, and in the widest vector register.
_CACHE_LINE = 64
# The float32 values in such a register.
VECTOR = 16


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Like `np.empty`, but from the start of a cache line. A vector across two is half as fast."""
    n_bytes = prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(n_bytes + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, offset=-memory.ctypes.data % _CACHE_LINE)


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    array = aligned_empty(shape, dtype)
    array.fill(0)
    return array


def add_vector(
    target: np.ndarray, at: np.uint64, weight: np.float32, source: np.ndarray, start: np.uint64
) -> None:
    """Add a weighted vector of one C-ordered float32 array to another. The positions are flat.

    A kernel does this without a loop. A loop would be vectorised too, but would first check its
    length and whether the arrays overlap, which takes longer than so short a sum.
    """
    target.flat[at : at + VECTOR] += weight * source.flat[start : start + VECTOR]


@overload(add_vector, strict=False)
def _add_vector_in_a_kernel(target: Any, at: Any, weight: Any, source: Any, start: Any) -> Any:
    if any(array.dtype != types.float32 or array.layout != "C" for array in (target, source)):
        return None  # which numba reports as an error of types
    add: Any = intrinsic(_add_vector_in_llvm)
    return lambda target, at, weight, source, start: add(target, at, weight, source, start)


def _add_vector_in_llvm(_: Any, target: Any, at: Any, weight: Any, source: Any, start: Any) -> Any:
    """What numba asks of an intrinsic: its signature, and a function that emits its code."""
    signature = types.void(target, types.uint64, types.float32, source, types.uint64)
    vector = ir.VectorType(ir.FloatType(), VECTOR)

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        def address(array_type: Any, array: Any, position: Any) -> Any:
            data = context.make_array(array_type)(context, builder, array).data
            return builder.bitcast(builder.gep(data, [position]), vector.as_pointer())

        target, at, weight, source, start = arguments
        weights = vector(None)
        for lane in range(VECTOR):
            weights = builder.insert_element(weights, weight, ir.IntType(32)(lane))
        values = builder.load(address(signature.args[3], source, start), align=4)
        term = builder.fmul(weights, values, flags=["contract"])
        total = address(signature.args[0], target, at)
        before = builder.load(total, align=4)
        builder.store(builder.fadd(before, term, flags=["contract"]), total, align=4)

    return signature, emit
