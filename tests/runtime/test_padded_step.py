"""The step as CUDA graphs capture it, run on the CPU."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from runtime import Engine
from runtime.execution.profiling import run_largest_step
from runtime.execution.streams import Stream
from runtime.sampling import methods
from tests.helpers import counted, mixed_params, outputs, prompts

aten = torch.ops.aten


class HostReadError(Exception):
    pass


class NoHostCalls(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("tolist", "numpy", "cpu", "item", "tensor", "as_tensor", "__bool__"):
            raise HostReadError(func.__name__)
        return func(*args, **(kwargs or {}))


class NoHostOps(TorchDispatchMode):
    """Also stops operations whose output's shape depends on values, and uploads of literals."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        indexes = func.overloadpacket in (aten.index, aten.index_put, aten.index_put_)
        masks = indexes and any(i is not None and i.dtype == torch.bool for i in args[1])
        tags = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(func.tags)
        if masks or (tags and not indexes) or func.overloadpacket in (aten.item, aten.is_nonzero):
            raise HostReadError(func)
        return func(*args, **(kwargs or {}))


class GraphLike(Stream):
    """Like a graph, it repeats the first phase that it saw under each key."""

    padded = overlaps = True

    def __init__(self, device=None):
        super().__init__(torch.device("cpu"))
        self.graphs, self.replays = {}, 0

    def run(self, key, phase):
        self.replays += key in self.graphs
        with NoHostCalls(), NoHostOps():
            (phase if key is None else self.graphs.setdefault(key, phase))()

    def reset(self):
        self.graphs = {}


@pytest.fixture
def padded(base):
    def build(**changes):
        config = base.replace(device="cpu", kernels="reference", max_context=112, **changes)
        return Engine(config, stream=GraphLike())

    return build


@pytest.mark.parametrize(
    "knobs",
    [
        {"draft": "none"},
        {"draft": "ngram"},
        {"draft": "draft", "k": 7, "tree_depth": 3, "verify_chunk": 20},
        {"draft": "draft", "k": 4, "tree_depth": 4, "copy_from": 2},
        {"draft": "draft", "k": 3, "prefill_chunk": 40, "verify_chunk": 9},
        {"draft": "draft", "k": {1: 4, 6: 0}, "memory": "450KiB", "verify_chunk": 8},
    ],
)
def test_the_padded_step_gives_the_plain_steps_tokens(knobs, toys, padded, engine_with):
    inputs, params = [p + p[:3] for p in prompts(13, longest=20)], mixed_params(13)
    params[3] = params[3].replace(repetition_penalty=2, logprobs=1, max_tokens=5)
    engine = padded(**knobs | {"draft": getattr(toys, knobs["draft"], knobs["draft"])})
    got, counters = counted(engine, inputs, params)
    assert got == outputs(engine_with(), inputs, params)
    for _ in range(2):
        engine.scheduler.reset()
        inputs = [[token + 1 for token in prompt] for prompt in inputs]  # new values, known shapes
        assert outputs(engine, inputs, params) == outputs(engine_with(), inputs, params)
    assert engine.stream.replays > 10
    assert knobs["draft"] == "none" or counters.accepted_tokens
    assert engine.scheduler.target_pool.used == engine.scheduler.draft_pool.used == 0


@pytest.mark.parametrize("method", ["ratio", "block"])
def test_independent_methods_pad_too(method, toys, padded, engine_with):
    """Overlap shortens the last drafts before the length cap, so only the start is compared."""
    knobs = {"draft": toys.draft, "k": 2, "verification": method, "verify_chunk": 12}
    inputs, params = prompts(9, longest=4), mixed_params(9, max_tokens=22, ignore_eos=True)
    runs = outputs(padded(**knobs), inputs, params), outputs(engine_with(**knobs), inputs, params)
    assert [tokens[:12] for tokens in runs[0]] == [tokens[:12] for tokens in runs[1]]


@pytest.mark.parametrize(
    "read", [lambda k: int(k[0]), lambda k: k.tolist(), lambda k: k[k > 0], lambda k: k.nonzero()]
)
def test_a_host_read_in_the_step_is_caught(read, toys, padded, monkeypatch):
    monkeypatch.setattr(methods, "leading_run", lambda keeps, k: read(k))
    with pytest.raises(HostReadError):
        padded(draft=toys.draft).generate(prompts(1), mixed_params(1))


def test_the_memory_profiling_pass_runs_a_full_chunk(engine_with, monkeypatch):
    engine, rows = engine_with(prefill_chunk=2048), []
    target = engine.library.target
    forward = target.forward
    monkeypatch.setattr(
        target, "forward", lambda b, c, *_: rows.append(len(b.slot_mapping)) or forward(b, c)
    )
    run_largest_step(engine.config, target)
    assert rows == [2046]
