"""These helpers give compiled code the views of memory that numba does not offer."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from runtime.kernels.cpu.instructions import fetch_ahead
from runtime.kernels.cpu.jit import kernel

CACHE_LINE = 64


@intrinsic
def holds(_: Any, array: Any, kind: Any) -> Any:
    """Return whether `array` has elements of a numpy type. LLVM drops the branch not taken."""
    answer = ir.IntType(1)(array.dtype == kind.instance_type)
    return types.boolean(array, kind), lambda *_: answer


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        data = context.make_array(array)(context, builder, values[0]).data
        fetch_ahead(builder, builder.gep(data, [values[1]]))

    return types.void(array, types.int64), generate


@kernel(inline="always")
def prefetch_all(values: np.ndarray) -> None:
    for index in range(0, len(values), CACHE_LINE // values.itemsize):
        prefetch(values, index)


@kernel()
def aligned(count: int, dtype: Any) -> np.ndarray:
    """Return an uninitialized array that starts on a cache line."""
    memory = np.empty(count + CACHE_LINE, dtype)
    first = -np.int64(memory.ctypes.data) % CACHE_LINE // memory.itemsize
    return memory[first : first + count]


@intrinsic
def row_of(_: Any, matrix: Any, row: Any) -> Any:
    """Return a row of a matrix whose rows are padded, typed as contiguous so that it vectorises."""
    kind = types.Array(matrix.dtype, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        whole = context.make_array(matrix)(context, builder, values[0])
        offset = builder.mul(values[1], builder.extract_value(whole.strides, 0))
        size = context.get_constant(types.intp, matrix.dtype.bitwidth // 8)
        view = context.make_array(kind)(context, builder)
        data, length = cgutils.pointer_add(builder, whole.data, offset), whole.shape
        populate_array(view, data, [builder.extract_value(length, 1)], [size], size, None)
        return view._getvalue()

    return kind(matrix, types.int64), generate


def _borrowed_type(kind: Any) -> Any:
    if isinstance(kind, types.BaseTuple):
        members = [_borrowed_type(member) for member in kind]
        return types.BaseTuple.from_types(members, getattr(kind, "instance_class", None))
    padded = isinstance(kind, types.Array) and (kind.dtype, kind.ndim) == (types.float32, 2)
    return kind.copy(layout="A") if padded else kind


@intrinsic
def borrow(_: Any, value: Any) -> Any:
    """Return `value` with arrays that do not keep their memory alive, which the caller must do.

    Threads would otherwise contend for the arrays' reference counts at every call. Each fp32 matrix
    is also typed as one with padded rows, so that a kernel is compiled once for both kinds.
    """

    def convert(context: Any, builder: Any, kind: Any, item: Any) -> Any:
        if isinstance(kind, types.BaseTuple):
            members = zip(kind, cgutils.unpack_tuple(builder, item, len(kind)), strict=True)
            converted = [convert(context, builder, *member) for member in members]
            return context.make_tuple(builder, _borrowed_type(kind), converted)
        if not isinstance(kind, types.Array):
            context.nrt.incref(builder, kind, item)
            return item
        array = context.make_array(kind)(context, builder, item)
        array.meminfo, array.parent = array.meminfo.type(None), array.parent.type(None)
        return array._getvalue()

    return _borrowed_type(value)(value), lambda context, builder, _, values: convert(
        context, builder, value, values[0]
    )
