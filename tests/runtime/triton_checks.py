"""What the Triton tests run in processes of their own."""

import inspect
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from runtime import Engine, EngineConfig
from runtime.kernels import check
from runtime.kernels.cuda import TritonKernels, attention, rows, sampling
from tests.helpers import mixed_params, outputs, prompts
from tests.runtime.test_kernels import random_case
from tests.runtime.test_padded_step import GraphLike

CPU = torch.device("cpu")
SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}  # the least of any card that runs each


def interpret(target, draft):
    # The interpreter has no bf16 arithmetic, so fp16 stands for the 16-bit types.
    for seed, dtype in enumerate([torch.float32, torch.float16, torch.float32]):
        check.check_kernels(TritonKernels(CPU, dtype), random_case(seed, sizes=(8, 16, 80)))

    kernels = TritonKernels(CPU, torch.float32)
    logits = (torch.randn(4, 300, generator=torch.Generator().manual_seed(0)) * 3).bfloat16()
    logits[2:] -= 30
    settings = torch.tensor([[1, 7, 1, 0], [1, 0, 0.9, 0]] * 2)
    wanted = check.ReferenceKernels(CPU, torch.float32).cutoff(logits, settings)
    assert torch.equal(
        logits >= kernels.cutoff(logits, settings)[:, None], logits >= wanted[:, None]
    )

    config = EngineConfig(target=target, memory="4MiB", device="cpu", kernels="reference")
    inputs, params = prompts(3, longest=4)[1:], mixed_params(2, max_tokens=6)
    stream = GraphLike()
    stream.run = lambda key, phase: phase()  # the interpreter itself reads on the host
    with (
        mock.patch("runtime.models.library.choose_kernels", return_value=kernels),
        mock.patch("runtime.models.library.check_kernels"),
    ):
        engine = Engine(config.replace(draft=draft, k=2), stream=stream)
    assert outputs(engine, inputs, params) == outputs(Engine(config), inputs, params)


class Compiling(TritonKernels):
    """Compiles each launch in place of running it."""

    def __init__(self, dtype):
        super().__init__(CPU, dtype)
        self.compiled = {}

    def launch(self, kernel, grid, *arguments, **options):
        signature, constants, aligned = {}, {}, {}
        for index, (param, value) in enumerate(zip(kernel.params, arguments, strict=True)):
            signature[param.name] = "constexpr" if param.is_constexpr else mangle_type(value)
            if param.is_constexpr:
                constants[param.name] = value
            elif isinstance(value, torch.Tensor):
                aligned[index,] = [["tt.divisibility", 16]]
        key = repr((signature, constants))
        if key not in self.compiled:
            self.compiled[key] = kernel
            for capability, limit in SHARED_MEMORY.items():
                source = ASTSource(kernel, signature, constants, aligned)
                binary = triton.compile(source, GPUTarget("cuda", capability, 32), options)
                assert binary.asm["cubin"]
                assert binary.metadata.shared <= limit


def compile_all():
    kernels = Compiling(torch.bfloat16)
    for entries in (((900, 1), (5, 1)), ((0, 700),)):  # decode split over the context, and prefill
        case = check.Case(32, 8, 128, True, 128256, entries=entries)
        list(check._run(kernels, kernels, case))
    written = {
        kernel
        for module in (attention, rows, sampling)
        for name, kernel in inspect.getmembers(module, lambda x: isinstance(x, JITFunction))
        if not name.startswith("_")
    }
    assert set(kernels.compiled.values()) == written
