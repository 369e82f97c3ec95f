"""This is the one hand-vectorised loop on the CPU. It multiplies a few rows by a narrow panel.

Linear layers and both products of attention are made of it. Every output is one chain of
multiply-adds in depth order, so a row's bits never depend on the rows computed beside it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from runtime.kernels.cpu.instructions import (
    F32,
    I8,
    I32,
    I64,
    INT8_GROUP_WORDS,
    Widened,
    call,
    fetch_ahead,
    instructions_for,
    load,
    shuffle,
    spread,
)


class _Operands(NamedTuple):
    out: Any
    out_stride: Any
    add: Any
    left: Any
    left_stride: Any
    left_row_stride: Any
    right: Any
    right_stride: Any
    panel_stride: Any
    depth: Any
    ahead: Any
    ahead_bytes: Any
    pages: Any = None
    page_lines: Any = None


def _forbid_unrolling(branch: Any) -> None:
    """Mark the branch that closes a loop. Unrolled, a tile runs out of registers."""
    module = branch.module
    option = module.add_metadata(["llvm.loop.unroll.disable"])
    loop = module.add_metadata([str(len(module.metadata))])
    loop.operands = loop, option  # LLVM knows a loop's options by this reference to themselves.
    branch.set_metadata("llvm.loop", loop)


class _Tile:
    """This writes the loop for one number of rows."""

    def __init__(
        self, builder: Any, rows: int, lanes: int, panels: int, dtype: Any, operands: _Operands
    ) -> None:
        self._builder, self._rows, self._lanes, self._on = builder, rows, lanes, operands
        self._dtype, self._count = dtype, panels
        self._start_at(I64(0))
        self._floats = ir.VectorType(F32, lanes)
        self._outputs = {
            (panel, row): builder.gep(
                self._at(operands.out, I64(row), operands.out_stride), [I64(panel * lanes)]
            )
            for panel in range(panels)
            for row in range(rows)
        }

    def emit(self) -> None:
        builder, order, on = self._builder, self._panels[0].order, self._on
        sums = {
            place: cgutils.alloca_once_value(builder, self._floats(None)) for place in self._outputs
        }
        with builder.if_then(on.add):
            for place, output in self._outputs.items():
                start = load(builder, output, F32, self._lanes)
                builder.store(shuffle(builder, start, start, order), sums[place])
        if self._panels[0].grouped:
            self._add_groups(sums)
        elif on.pages is not None:
            self._add_pages(sums)
        else:
            self._add_lines(sums, on.left, I64(0), on.depth)
        for place, output in self._outputs.items():
            value = builder.load(sums[place])
            value = shuffle(builder, value, value, [order.index(n) for n in range(self._lanes)])
            builder.store(value, builder.bitcast(output, self._floats.as_pointer()), align=4)

    def _start_at(self, offset: Any) -> None:
        """Read and prefetch from this far past the operands' starts."""
        builder, on, kind = self._builder, self._on, instructions_for(self._dtype)
        offsets = [
            builder.add(offset, builder.mul(I64(n), on.panel_stride)) for n in range(self._count)
        ]
        self._panels: list[Widened] = [
            kind(builder, self._dtype, self._lanes, builder.gep(on.right, [at]), on.right_stride)
            for at in offsets
        ]
        self._ahead = [builder.gep(on.ahead, [at]) for at in offsets]

    def _at(self, pointer: Any, index: Any, stride: Any) -> Any:
        return self._builder.gep(pointer, [self._builder.mul(index, stride)])

    def _word(self, left: Any, line: Any, row: int) -> Any:
        on = self._on
        return self._at(self._at(left, line, on.left_stride), I64(row), on.left_row_stride)

    def _add_lines(self, sums: dict, left: Any, first: Any, count: Any) -> None:
        builder = self._builder
        with cgutils.for_range(builder, count) as loop:
            line = builder.add(first, loop.index)
            lines = []
            for number, panel in enumerate(self._panels):
                self._prefetch(number, line)
                lines.append(panel.read(line))
            for row in range(self._rows):
                word = self._word(left, loop.index, row)
                for number, (panel, weights) in enumerate(zip(self._panels, lines, strict=True)):
                    total = sums[number, row]
                    builder.store(panel.multiply_add(builder.load(total), weights, word), total)
            last_block = builder.block
        _forbid_unrolling(last_block.terminator)

    def _add_pages(self, sums: dict) -> None:
        builder, on = self._builder, self._on
        with cgutils.for_range_slice(builder, I64(0), on.depth, on.page_lines) as (first, page):
            self._start_at(builder.load(builder.gep(on.pages, [page])))
            count = call(builder, "llvm.smin.i64", I64, builder.sub(on.depth, first), on.page_lines)
            self._add_lines(sums, self._word(on.left, first, 0), I64(0), count)

    def _add_groups(self, sums: dict) -> None:
        """Add each group of int8 activations up in integers, and then scale it."""
        builder, on, lanes, lines = self._builder, self._on, self._lanes, I64(INT8_GROUP_WORDS - 2)
        whole = {place: cgutils.alloca_once(builder, ir.VectorType(I32, lanes)) for place in sums}
        with cgutils.for_range(builder, builder.udiv(on.depth, lines)) as group:
            left = self._word(on.left, builder.mul(group.index, I64(INT8_GROUP_WORDS)), 0)
            for (_, row), total in whole.items():
                start = load(builder, self._word(left, I64(0), row), I32)
                builder.store(spread(builder, start, lanes), total)
            first = builder.mul(group.index, lines)
            self._add_lines(whole, self._word(left, I64(2), 0), first, lines)
            for (panel, row), total in sums.items():
                scale = spread(builder, load(builder, self._word(left, I64(1), row), F32), lanes)
                part = builder.sitofp(builder.load(whole[panel, row]), self._floats)
                name = f"llvm.fma.v{lanes}f32"
                builder.store(
                    call(builder, name, part.type, part, scale, builder.load(total)), total
                )

    def _prefetch(self, panel: int, line: Any) -> None:
        builder, on, kind = self._builder, self._on, self._panels[panel]
        start = builder.bitcast(self._ahead[panel], I8.as_pointer())
        start = self._at(start, line, on.ahead_bytes)
        for part in range(kind.prefetches):
            fetch_ahead(builder, builder.gep(start, [I64(64 * part)]), kind.locality)


def tile_product(max_rows: int, lanes: int, panels: int = 1) -> Callable[..., None]:
    """Make `tile(rows, out, left, right, depth, ahead, paging)` for use inside numba functions.

    It sums `left[d, r] * right[d, c]` over `d < depth` into `out[r, c]`, for `r < rows` and
    `c < lanes`. The type of `right`'s array chooses the instructions. Nothing is bounds-checked.

    Each operand is `(array, offset, stride)`: where its first line starts and how far apart its
    lines are, in elements. Each has a fourth item. For `out` it says whether to add to what `out`
    holds. For `left` it is the distance from one `r` to the next. For `right` it is the distance
    from one of the `panels` to the next, whose results lie side by side in `out`.

    `ahead` is `(offset, stride)` into `right`'s array, with the stride in bytes: the memory to
    prefetch meanwhile. `paging` is empty or `(pages, lines)`. Then `right` has that many lines in a
    page, and each page's place in `pages` is added to the offsets of `right` and `ahead`.
    """

    def tile(
        _: Any, rows: Any, out: Any, left: Any, right: Any, depth: Any, ahead: Any, paging: Any
    ) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
            def unpack(index: int) -> list[Any]:
                array, *rest = cgutils.unpack_tuple(builder, values[index])
                kind = signature.args[index][0]
                return [context.make_array(kind)(context, builder, array).data, *rest]

            operands = []
            for data, offset, *rest in map(unpack, (1, 2, 3)):
                operands += [builder.gep(data, [offset]), *rest]
            offset, stride = cgutils.unpack_tuple(builder, values[5])
            operands += [values[4], builder.gep(data, [offset]), stride]
            on = _Operands(*operands, *(unpack(6) if len(paging) else ()))
            for count in range(1, max_rows + 1):
                with builder.if_then(builder.icmp_signed("==", values[0], I64(count))):
                    _Tile(builder, count, lanes, panels, right[0].dtype, on).emit()

        return types.void(types.int64, out, left, right, types.int64, ahead, paging), generate

    return intrinsic(tile)
