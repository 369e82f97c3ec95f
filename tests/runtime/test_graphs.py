"""The step as a GPU runs it, with padded graphs and a host that runs ahead, tried on the CPU."""

import gc
import random
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from runtime import Engine
from runtime.execution import streams
from runtime.execution.graphs import SIZES
from runtime.execution.profiling import run_largest_step
from runtime.execution.runner import Runner
from runtime.models.transformer import Transformer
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


class FakeCuda:
    """This stands for `torch.cuda`. Like a graph, its graphs repeat a pass on the same buffers."""

    def __init__(self, monkeypatch):
        self.capturing, self.replays = None, 0
        forward = Transformer.forward

        def recorded(*arguments):
            # The reference kernels read values on the host, where a GPU's do not.
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                result = forward(*arguments)
            if self.capturing:
                self.capturing.repeat = lambda: result.copy_(recorded(*arguments))
            return result

        monkeypatch.setattr(Transformer, "forward", recorded)
        monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
        monkeypatch.setattr(streams, "torch", SimpleNamespace(**vars(torch) | {"cuda": self}))

    def CUDAGraph(self):
        def capture_begin(pool, capture_error_mode):
            assert not gc.isenabled(), "Collecting an old graph would abort the capture."
            self.capturing = graph

        def replay():
            self.replays += 1
            graph.repeat()

        graph = SimpleNamespace(capture_begin=capture_begin, replay=replay)
        graph.capture_end = lambda: setattr(self, "capturing", None)
        return graph

    def Stream(self, device):
        return SimpleNamespace(wait_stream=self.synchronize, wait_event=self.synchronize)

    def Event(self, enable_timing):
        return SimpleNamespace(record=int, synchronize=self.synchronize, elapsed_time=lambda _: 1)

    def synchronize(self, *_):
        assert not self.capturing

    current_stream, empty_cache, graph_pool_handle = Stream, synchronize, object
    stream = nullcontext


@contextmanager
def no_host_reads():
    with NoHostCalls(), NoHostOps():
        yield


@pytest.fixture
def cuda(monkeypatch):
    def launch(runner, *arguments, launch=Runner.launch):
        with no_host_reads() if runner.stream.overlaps else nullcontext():
            return launch(runner, *arguments)

    monkeypatch.setattr(Runner, "launch", launch)
    return FakeCuda(monkeypatch)


@pytest.fixture
def padded(base, cuda):
    def build(**changes):
        config = base.replace(device="cpu", kernels="reference", max_context=112, **changes)
        return Engine(config, stream=streams.CudaStream(torch.device("cpu")))

    return build


@pytest.fixture(scope="module")
def plain(base):
    """These are some requests, and their answers without graphs or speculation."""
    inputs, params = [p + p[:3] for p in prompts(13, longest=20)], mixed_params(13)
    params[3] = params[3].replace(repetition_penalty=2, logprobs=1, max_tokens=5)
    return inputs, params, outputs(Engine(base.replace(device="cpu")), inputs, params)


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
def test_the_padded_step_gives_the_plain_steps_tokens(knobs, toys, padded, cuda, plain):
    inputs, params, wanted = plain
    engine = padded(**knobs | {"draft": getattr(toys, knobs["draft"], knobs["draft"])})
    before = cuda.replays
    got, counters = counted(engine, inputs, params)
    assert got == wanted
    assert cuda.replays - before >= counters.steps
    assert knobs["draft"] == "none" or counters.accepted_tokens
    assert engine.scheduler.target_pool.used == engine.scheduler.draft_pool.used == 0


def test_jittered_traffic_and_new_configs_capture_nothing(toys, padded, plain):
    (inputs, params, wanted), rng = plain, random.Random(0)
    engine = padded(draft=toys.draft)
    assert engine.stream.captures == 2 * len(SIZES)
    waiting, readers = list(zip(inputs, params, strict=True)), []
    while waiting or engine.scheduler.busy:
        if waiting and rng.random() < 0.5:
            readers.append(engine.prepare(*waiting.pop(0)))
            engine.scheduler.add(readers[-1].request)
        if rng.random() < 0.2:
            knobs = {"k": rng.randint(0, 9), "tree_depth": rng.randint(0, 3)}
            engine.reconfigure(engine.config.replace(**knobs, prefill_chunk=rng.randint(20, 99)))
        engine.step()
    assert [reader.take().tokens for reader in readers] == wanted
    assert engine.stream.captures == 2 * len(SIZES)


def test_the_graphs_of_earlier_pools_are_kept_up_to_a_limit(toys, padded, plain, monkeypatch):
    monkeypatch.setattr(streams, "_MOST_POOLS", 4)
    (inputs, params, wanted), captured = plain, []
    engine = padded(draft=toys.draft, draft_kv_share=0.1)
    for share in (0.2, 0.1, 0.3, 0.2):
        engine.reconfigure(engine.config.replace(draft_kv_share=share))
        captured.append(engine.stream.captures / len(SIZES))
        assert outputs(engine, inputs[:2], params[:2]) == wanted[:2]
    assert captured == [3, 3, 4, 6]


@pytest.mark.parametrize("method", ["ratio", "block"])
def test_independent_methods_pad_too(method, toys, padded, base):
    """Overlap shortens the last drafts before the length cap, so only the start is compared."""
    knobs = {"draft": toys.draft, "k": 2, "verification": method, "verify_chunk": 12}
    inputs, params = prompts(9, longest=4), mixed_params(9, max_tokens=22, ignore_eos=True)
    engines = padded(**knobs), Engine(base.replace(device="cpu", kernels="reference", **knobs))
    runs = [outputs(engine, inputs, params) for engine in engines]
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
