"""This is the one hand-vectorised loop on the CPU. It multiplies a few rows by a narrow panel.

Linear layers and both products of attention are made of it. Every output is one chain of fused
multiply-adds in fp32, in depth order, so a row's bits never depend on the rows computed beside it.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

_WIDE = "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2]
# As many accumulators as the vector registers hold, with room left for the weights.
PANEL_COLUMNS = 32 if _WIDE else 16
PANEL_ROWS = 12 if _WIDE else 6

_F32, _I32, _I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_BYTES = ir.IntType(8).as_pointer()


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_I32, len(lanes))(lanes))


def _load(builder: Any, pointer: Any, element: Any, lanes: int) -> Any:
    vector = ir.VectorType(element, lanes)
    return builder.load(builder.bitcast(pointer, vector.as_pointer()), align=1, typ=vector)


def _widen(builder: Any, pointer: Any, dtype: Any, lanes: int) -> Any:
    """Load fp32, int8 or bf16 (held as int16) as fp32. bf16 gives even columns, then odd."""
    floats = ir.VectorType(_F32, lanes)
    if dtype == types.float32:
        return _load(builder, pointer, _F32, lanes)
    if dtype == types.int8:
        return builder.sitofp(_load(builder, pointer, ir.IntType(8), lanes), floats)
    pairs = _load(builder, pointer, _I32, lanes // 2)
    even = builder.shl(pairs, pairs.type([16] * (lanes // 2)))
    odd = builder.and_(pairs, pairs.type([-65536] * (lanes // 2)))
    return builder.bitcast(_shuffle(builder, even, odd, list(range(lanes))), floats)


def _declare(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    return cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, arguments), name)


def _emit(
    builder: Any, rows: int, lanes: int, panels: int, dtype: Any, operands: list[Any]
) -> None:
    out, out_stride, left, left_stride, left_row_stride, right, right_stride = operands[:7]
    depth, ahead, ahead_bytes = operands[7:]
    floats = ir.VectorType(_F32, lanes)
    fma = _declare(builder, f"llvm.fma.v{lanes}f32", floats, floats, floats, floats)
    prefetch = _declare(builder, "llvm.prefetch.p0", ir.VoidType(), _BYTES, _I32, _I32, _I32)
    order = list(range(lanes))
    if dtype == types.int16:
        order = order[::2] + order[1::2]

    def at(pointer: Any, index: Any, stride: Any) -> Any:
        return builder.gep(pointer, [builder.mul(index, stride)])

    outputs = {
        (panel, row): at(at(out, _I64(row), out_stride), _I64(panel), _I64(lanes))
        for panel in range(panels)
        for row in range(rows)
    }
    sums = {place: cgutils.alloca_once(builder, floats) for place in outputs}
    for place, output in outputs.items():
        start = _load(builder, output, _F32, lanes)
        builder.store(_shuffle(builder, start, start, order), sums[place])
    panel_stride = builder.mul(depth, right_stride)
    with cgutils.for_range(builder, depth) as loop:
        column = at(left, loop.index, left_stride)
        for panel in range(panels):
            line = builder.bitcast(at(ahead, _I64(panel), panel_stride), _BYTES)
            builder.call(prefetch, [at(line, loop.index, ahead_bytes), _I32(0), _I32(2), _I32(1)])
            stored = at(at(right, _I64(panel), panel_stride), loop.index, right_stride)
            weights = _widen(builder, stored, dtype, lanes)
            for row in range(rows):
                value = builder.load(at(column, _I64(row), left_row_stride))
                lane = builder.insert_element(floats(None), value, _I32(0))
                spread, total = _shuffle(builder, lane, lane, [0] * lanes), sums[panel, row]
                builder.store(builder.call(fma, [spread, weights, builder.load(total)]), total)
    for place, output in outputs.items():
        value = builder.load(sums[place])
        value = _shuffle(builder, value, value, [order.index(lane) for lane in range(lanes)])
        builder.store(value, builder.bitcast(output, floats.as_pointer()), align=4)


def tile_product(max_rows: int, lanes: int, panels: int = 1) -> Callable[..., None]:
    """Make `tile(rows, out, left, right, depth, ahead)` for use inside numba functions.

    It adds `left[d, r] * right[d, c]` to `out[r, c]` for `r < rows`, `c < lanes`, `d < depth`.
    Each operand is `(array, offset, stride)`: where its first line starts and how far apart its
    lines are, in elements. `left` adds a fourth item, the distance from one `r` to the next.
    `ahead` is `(offset, stride)` into `right`'s array, with the stride in bytes: the memory to
    prefetch meanwhile. With several `panels`, the next ones follow `depth` lines apart in `right`
    and `lanes` apart in `out`. Nothing is bounds-checked.
    """

    def tile(_: Any, rows: Any, out: Any, left: Any, right: Any, depth: Any, ahead: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
            operands = []
            for kind, operand in zip(signature.args[1:4], values[1:4], strict=True):
                array, offset, *strides = cgutils.unpack_tuple(builder, operand)
                data = context.make_array(kind[0])(context, builder, array).data
                operands += [builder.gep(data, [offset]), *strides]
            offset, stride = cgutils.unpack_tuple(builder, values[5])
            operands += [values[4], builder.gep(data, [offset]), stride]
            for count in range(1, max_rows + 1):
                with builder.if_then(builder.icmp_signed("==", values[0], _I64(count))):
                    _emit(builder, count, lanes, panels, right[0].dtype, operands)

        return types.void(types.int64, out, left, right, types.int64, ahead), generate

    return intrinsic(tile)
