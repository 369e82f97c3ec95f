"""For each way to store a panel, a class here writes the LLVM code that reads and multiplies it.

A panel is a sequence of lines. A line holds one, two or four consecutive weights of each column,
and it is multiplied by one 32-bit word of each row, which holds as many activations.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

F32, I8, I16, I32, I64 = ir.FloatType(), *map(ir.IntType, (8, 16, 32, 64))
# Int8 activations are scaled in groups of this many, so that an outlier spoils only its own group.
INT8_GROUP = 64
INT8_GROUP_WORDS = 2 + INT8_GROUP // 4  # a sum to start from, a scale, and then the activations
# These are the lengths of a line of 12-bit weights and of one that is kept whole, in 16-bit units.
SHORT_LINE, WHOLE_LINE = 48, 64
NOT_KEPT, INTO_L2, INTO_L1 = 0, 2, 3  # LLVM has these numbers for where a prefetch goes.


def shuffle(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(list(lanes)))


def spread(builder: Any, value: Any, lanes: int) -> Any:
    lane = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, I32(0))
    return shuffle(builder, lane, lane, [0] * lanes)


def load(builder: Any, pointer: Any, element: Any, lanes: int = 0) -> Any:
    kind = ir.VectorType(element, lanes) if lanes else element
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1, typ=kind)


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def fetch_ahead(builder: Any, pointer: Any, locality: int = INTO_L2) -> None:
    """Start to read the memory at `pointer`, which need not be valid."""
    address = builder.bitcast(pointer, I8.as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(locality), I32(1))


class Widened:
    """fp32, int8 or bf16 (held as int16) weights are widened, and multiplied in fp32."""

    prefetches = 1  # for each line, so that no cache line is left out
    locality = INTO_L2
    grouped = False

    def __init__(self, builder: Any, dtype: Any, lanes: int, start: Any, stride: Any) -> None:
        self.builder, self.dtype, self.lanes = builder, dtype, lanes
        self.start, self.stride = start, stride
        self.order = list(range(lanes))  # the column that each lane of the sums stands for
        if dtype == types.int16:
            self.order = self.order[::2] + self.order[1::2]

    def _line(self, index: Any) -> Any:
        return self.builder.gep(self.start, [self.builder.mul(index, self.stride)])

    def read(self, index: Any) -> Any:
        """Return the weights of a line. Lines must be read in order."""
        builder, lanes, line = self.builder, self.lanes, self._line(index)
        floats = ir.VectorType(F32, lanes)
        if self.dtype == types.float32:
            return load(builder, line, F32, lanes)
        if self.dtype == types.int8:
            return builder.sitofp(load(builder, line, I8, lanes), floats)
        pairs = load(builder, line, I32, lanes // 2)
        even = builder.shl(pairs, pairs.type([16] * (lanes // 2)))
        odd = builder.and_(pairs, pairs.type([-65536] * (lanes // 2)))
        return builder.bitcast(shuffle(builder, even, odd, range(lanes)), floats)

    def multiply_add(self, sums: Any, weights: Any, word: Any) -> Any:
        values = spread(self.builder, load(self.builder, word, F32), self.lanes)
        return call(self.builder, f"llvm.fma.v{self.lanes}f32", sums.type, values, weights, sums)


class Bf16Pairs(Widened):
    """Pairs of bf16 weights, held as uint32, go through the bf16 dot product."""

    instruction = "llvm.x86.avx512bf16.dpbf16ps.512"
    locality = INTO_L1  # On Zen 5 this reads a tenth faster.

    def read(self, index: Any) -> Any:
        return load(self.builder, self._line(index), I32, self.lanes)

    def multiply_add(self, sums: Any, weights: Any, word: Any) -> Any:
        builder, results = self.builder, []
        values = spread(builder, load(builder, word, I32), 16)
        for first in range(0, self.lanes, 16):
            total, part = (
                shuffle(builder, x, x, range(first, first + 16)) for x in (sums, weights)
            )
            results.append(call(builder, self.instruction, total.type, total, part, values))
        return shuffle(builder, results[0], results[-1], range(self.lanes))


class Int8Quads(Bf16Pairs):
    """Four int8 weights, each held as uint8 with 128 added, go through the int8 dot product."""

    instruction = "llvm.x86.avx512.vpdpbusd.512"
    prefetches = 2
    locality = NOT_KEPT  # A draft's passes are short, so it matters that they evict nothing.
    grouped = True


class TwelveBits(Bf16Pairs):
    """bf16 pairs are restored from 12 bits each. `twelve_bits.py` describes the layout."""

    prefetches = 2

    def __init__(self, builder: Any, dtype: Any, lanes: int, start: Any, stride: Any) -> None:
        super().__init__(builder, dtype, lanes, start, stride)
        base, header = (builder.load(builder.gep(start, [I64(index)])) for index in (0, 1))
        codes = ir.VectorType(I8, 64)([(code & 7) - (code & 8) * 16 for code in range(64)])
        self._high_bytes = builder.add(codes, spread(builder, builder.trunc(base, I8), 64))
        first_line = builder.gep(start, [builder.zext(header, I64)])
        self._next_line = cgutils.alloca_once_value(builder, first_line)
        self._next_whole = cgutils.alloca_once_value(builder, builder.gep(start, [I64(2)]))
        self._weights = cgutils.alloca_once(builder, ir.VectorType(I32, lanes))

    def read(self, index: Any) -> Any:
        builder = self.builder
        line, listed = builder.load(self._next_line), builder.load(self._next_whole)
        whole = builder.icmp_unsigned("==", builder.trunc(index, I16), builder.load(listed))
        with builder.if_else(whole, likely=False) as (kept_whole, shortened):
            with kept_whole:
                builder.store(load(builder, line, I32, self.lanes), self._weights)
                builder.store(builder.gep(line, [I64(WHOLE_LINE)]), self._next_line)
                builder.store(builder.gep(listed, [I64(1)]), self._next_whole)
            with shortened:
                builder.store(self._restore(line), self._weights)
                builder.store(builder.gep(line, [I64(SHORT_LINE)]), self._next_line)
        return builder.load(self._weights)

    def _restore(self, line: Any) -> Any:
        builder, table = self.builder, self._high_bytes
        low = load(builder, line, I16, 32)
        codes = load(builder, builder.gep(line, [I64(32)]), I32, 8)
        codes = shuffle(builder, codes, codes, [*range(8)] * 2)
        codes = builder.bitcast(builder.lshr(codes, codes.type([0] * 8 + [4] * 8)), table.type)
        high = call(builder, "llvm.x86.avx512.permvar.qi.512", table.type, table, codes)
        high = builder.bitcast(high, low.type)
        # This takes the bits of `high` where the mask has ones, and those of `low` elsewhere.
        words = ir.VectorType(I32, 16)
        choice = [builder.bitcast(x, words) for x in (high, low)] + [words([-16711936] * 16)]
        first = call(builder, "llvm.x86.avx512.pternlog.d.512", words, *choice, I32(0xE4))
        first = builder.bitcast(first, low.type)
        second = call(builder, "llvm.fshl.v32i16", low.type, high, low, low.type([8] * 32))
        return builder.bitcast(shuffle(builder, first, second, range(64)), ir.VectorType(I32, 32))


def instructions_for(dtype: Any) -> type[Widened]:
    """Return the class for panels that are stored in an array of this numba type."""
    dots = {types.uint32: Bf16Pairs, types.uint16: TwelveBits, types.uint8: Int8Quads}
    return dots.get(dtype, Widened)
