"""What only a GPU can show. With one present, the other engine tests run on it as well."""

import pytest
import torch

from runtime import Engine, SamplingParams
from runtime.errors import BudgetError
from runtime.kernels import choose_kernels
from runtime.kernels.check import check_kernels
from tests.helpers import mixed_params, outputs, prompts
from tests.runtime.test_kernels import random_case

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_triton_kernels_match_the_reference(dtype):
    kernels = choose_kernels(torch.device("cuda"), getattr(torch, dtype), 16, fast=True)
    for seed in range(2):
        check_kernels(kernels, random_case(seed, sizes=(64, 128)).with_long_context())


@pytest.mark.parametrize(
    ("draft", "depth"), [("none", 0), ("ngram", 0), ("draft", 0), ("draft", 2)]
)
def test_graphs_give_the_cpus_tokens(draft, depth, toys, base):
    inputs, params = prompts(13), mixed_params(13)
    wanted = outputs(Engine(base.replace(device="cpu", kernels="reference")), inputs, params)
    engine = Engine(
        base.replace(draft=getattr(toys, draft, draft), prefill_chunk=64, tree_depth=depth)
    )
    captures = engine.stream.captures
    assert outputs(engine, inputs, params) == wanted
    engine.reconfigure(engine.config.replace(k=7, prefill_chunk=200))
    engine.scheduler.reset()
    assert outputs(engine, inputs, params) == wanted
    assert 0 < captures == engine.stream.captures


@pytest.mark.parametrize("method", ["coupled", "ratio", "block"])
def test_a_warm_step_never_waits_for_the_device(method, toys, base):
    engine = Engine(base.replace(draft=toys.draft, verification=method))
    params = SamplingParams(seed=0, top_p=0.9, max_tokens=40, ignore_eos=True)
    wanted = outputs(engine, [[1, 2, 3]], params)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert outputs(engine, [[1, 2, 3]], params) == wanted
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_memory_defaults_to_what_is_free_and_too_much_is_survived(base):
    torch.cuda.empty_cache()
    free, whole = torch.cuda.mem_get_info()
    engine = Engine(base.replace(memory=None))
    assert 0.8 * free < engine.config.memory < free
    wanted = outputs(engine, prompts(2), mixed_params(2))
    with pytest.raises(BudgetError):
        engine.reconfigure(engine.config.replace(memory=2 * whole))
    assert outputs(engine, prompts(2), mixed_params(2)) == wanted
