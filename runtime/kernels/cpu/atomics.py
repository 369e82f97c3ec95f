"""Threads in compiled code wait for each other through these operations on arrays of int64."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from runtime.kernels.cpu.instructions import I32, I64, call
from runtime.kernels.cpu.processor import X86

_SPINS = 200  # after which a waiting thread lets others have its core


def _counter(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    return builder.gep(data, [values[1]])


@intrinsic
def read(_: Any, counters: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, *given: Any) -> Any:
        return builder.load_atomic(_counter(context, builder, *given), "acquire", 8, typ=I64)

    return types.int64(counters, types.int64), generate


@intrinsic
def write(_: Any, counters: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store_atomic(values[2], _counter(context, builder, signature, values), "release", 8)

    return types.void(counters, types.int64, types.int64), generate


@intrinsic
def take_number(_: Any, counters: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, *given: Any) -> Any:
        return builder.atomic_rmw("add", _counter(context, builder, *given), I64(1), "acq_rel")

    return types.int64(counters, types.int64), generate


@intrinsic
def idle(_: Any, spins: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        if X86:
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())
        with builder.if_then(builder.icmp_signed(">", values[0], I64(_SPINS))):
            call(builder, "sched_yield", I32)

    return types.void(types.int64), generate
