"""What the Triton tests run in processes of their own."""

import inspect
import re
import subprocess
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from runtime import Engine, EngineConfig
from runtime.kernels import check
from runtime.kernels.cuda import TritonKernels, attention, cutoff, rows, sampling
from runtime.kernels.interface import Batch
from tests.helpers import mixed_params, outputs, prompts
from tests.runtime.test_kernels import random_case

CPU = torch.device("cpu")
SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}  # the least of any card that runs each
SPILLED_BYTES = {80: 384, 90: 192}  # the most for each thread


def interpret(target, draft):
    # The interpreter has no bf16 arithmetic, so fp16 stands for the 16-bit types.
    for seed, dtype in enumerate([torch.float32, torch.float16, torch.float32]):
        check.check_kernels(TritonKernels(CPU, dtype), random_case(seed, sizes=(8, 16, 80)))

    kernels = TritonKernels(CPU, torch.float32)
    check.check_kernels(kernels, check.Case(3, 1, 16, False, 100).with_long_context())
    logits = (torch.randn(4, 300, generator=torch.Generator().manual_seed(0)) * 3).bfloat16()
    logits[2:] -= 30
    settings = torch.tensor([[1, 7, 1, 0], [1, 0, 0.9, 0]] * 2)
    wanted = check.ReferenceKernels(CPU, torch.float32).cutoff(logits, settings)
    assert torch.equal(
        logits >= kernels.cutoff(logits, settings)[:, None], logits >= wanted[:, None]
    )

    config = EngineConfig(target=target, memory="4MiB", device="cpu", kernels="reference")
    inputs, params = prompts(3, longest=4)[1:], mixed_params(2, max_tokens=6)
    with (
        mock.patch("runtime.models.library.choose_kernels", return_value=kernels),
        mock.patch("runtime.models.library.check_kernels"),
    ):
        engine = Engine(config.replace(draft=draft, k=2))
    assert outputs(engine, inputs, params) == outputs(Engine(config), inputs, params)


class Compiling(TritonKernels):
    """Compiles each launch for a card, in place of running it."""

    def __init__(self, capability):
        super().__init__(CPU, torch.bfloat16)
        self.capability, self.binaries = capability, {}

    def launch(self, kernel, grid, *arguments, **options):
        signature, constants, aligned = {}, {}, {}
        for index, (param, value) in enumerate(zip(kernel.params, arguments, strict=True)):
            signature[param.name] = "constexpr" if param.is_constexpr else mangle_type(value)
            if param.is_constexpr or value is None:
                constants[param.name] = value
            elif isinstance(value, torch.Tensor) or not (param.do_not_specialize or value % 16):
                aligned[index,] = [["tt.divisibility", 16]]
        if (key := (kernel, repr((signature, constants, aligned)))) not in self.binaries:
            source = ASTSource(kernel, signature, constants, aligned)
            self.binaries[key] = triton.compile(
                source, GPUTarget("cuda", self.capability, 32), options
            )


def spilled_bytes(binary):
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def compile_all(capability):
    kernels = Compiling(capability)
    list(check._run(kernels, kernels, check.Case(32, 8, 128, True, 128256)))
    for heads, size in ((32, 128), (32, 64), (40, 128), (16, 256)):
        cache = torch.zeros(1, 1, 2, 8, 16, size, dtype=torch.bfloat16)
        for count in (1, 32, 512):
            queries, zeros = cache.new_zeros(count, heads, size), torch.zeros(count).int()
            batch = Batch(*[zeros] * 5, zeros[None], zeros.long(), count)
            kernels.attention(queries, cache, 0, batch._replace(context=zeros[:1]))
    for (kernel, _), binary in kernels.binaries.items():
        assert binary.metadata.shared <= SHARED_MEMORY[capability]
        assert spilled_bytes(binary) <= SPILLED_BYTES[capability]
        assert kernel is not attention.attend or "cp.async.cg" in binary.asm["ptx"]
    written = {
        kernel
        for module in (attention, cutoff, rows, sampling)
        for name, kernel in inspect.getmembers(module, lambda x: isinstance(x, JITFunction))
        if not name.startswith("_") and name != "load_logits"
    }
    assert {kernel for kernel, _ in kernels.binaries} == written
