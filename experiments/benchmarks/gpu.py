"""This measures the runtime on a GPU, in parts that each take under five minutes.

    python experiments/benchmarks/gpu.py [--part NAME]... [--toy] [--out FILE]

It needs no network: the models have random weights, in the shapes of Llama-3.1-8B and Llama-3.2-1B.
`--toy` runs every part at a size that suits a CPU, and its figures mean nothing.
"""

import argparse
import gc
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoConfig, AutoModelForCausalLM

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

from experiments import toy_models
from runtime import EngineConfig, SamplingParams
from runtime.kernels import choose_kernels
from runtime.kernels.interface import Batch
from runtime.limits import BLOCK_TOKENS
from runtime.models.weights import random_weights
from tuner.backends.builtin.worker import BuiltinWorker
from tuner.commands.options import RunOptions
from tuner.commands.run import run_study
from tuner.replay.costs import CostModel, describe
from tuner.storage.files import yaml_text
from tuner.storage.folder import StudyFolder

Figures = Iterator[tuple[str, Any]]

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ACCEPTANCE, K = 0.8, 4
TIMED_STEPS = 20

_LLAMA = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
_LLAMA |= {"max_position_embeddings": 40000}
SHAPES: dict[str, dict[str, Any]] = {
    "target": _LLAMA
    | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "head_dim": 128},
    "draft": _LLAMA
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "head_dim": 64}
    | {"tie_word_embeddings": True},
}

_RATES = [ACCEPTANCE ** (position + 1) for position in range(K)]
_CHAIN = {"k": K, "verification": "synthetic", "synthetic_acceptance": _RATES}
KNOBS: dict[str, dict[str, Any]] = {
    "plain": {"k": 0},
    "chain": _CHAIN,
    "tree": {"k": 15, "tree_depth": 6},
}


class Load(NamedTuple):
    name: str
    contexts: list[int]
    configs: tuple[str, ...] = ("plain", "chain")
    top_p: float = 1


LOADS = [
    Load("1 request", [32], ("plain", "chain", "tree")),
    Load("8 requests", [32] * 8, ("plain", "chain", "tree")),
    Load("32 requests", [32] * 32),
    Load("128 requests", [32] * 128),
    Load("1 request with top-p", [32], top_p=0.9),
    Load("32 requests with top-p", [32] * 32, top_p=0.9),
    Load("1 request at 1k", [1024]),
    Load("1 request at 8k", [8192]),
    Load("1 request at 32k", [32768]),
    Load("32 requests at 1k", [1024] * 32),
    Load("one at 32k and 31 at 1k", [32768] + [1024] * 31),
]


def seconds_of(work: Callable[[], Any], repeats: int = 1) -> float:
    synchronize = torch.cuda.synchronize if DEVICE.type == "cuda" else lambda: None
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    synchronize()
    return (time.perf_counter() - start) / repeats


def typical_seconds(work: Callable[[], Any]) -> float:
    return median(seconds_of(work, 8) for _ in range(5))


def save_shapes(folder: Path, toy: bool) -> tuple[str, str]:
    for name, shape in SHAPES.items():
        toy_models.toy_config(**({} if toy else shape)).save_pretrained(folder / name)
        toy_models.save_tokenizer(folder / name)
    return str(folder / "target"), str(folder / "draft")


def steps(folder: Path, toy: bool) -> Figures:
    """Time decode steps against the card's bandwidth, and against what replay predicts."""
    source = torch.randn(2**22 if toy else 2**29, device=DEVICE)
    bandwidth = 2 * source.nbytes / typical_seconds(source.clone)  # It reads and writes each byte.
    del source
    yield "copy bandwidth, GB/s", round(bandwidth / 1e9)

    (target, draft), start = save_shapes(folder, toy), time.perf_counter()
    base = EngineConfig(target=target, dtype="bfloat16")
    worker = BuiltinWorker(base, [draft], 2048, random_weights).load()
    yield "seconds to load", round(time.perf_counter() - start, 1)
    profile = [t for name in ("none", draft) for t in worker.profile(name, _params(1))]
    costs = CostModel.fit(profile, worker.padded)
    for load in LOADS:
        contexts = [min(length, 64) for length in load.contexts[:8]] if toy else load.contexts
        for name in load.configs:
            config = worker.base.replace(draft=draft, prefill_chunk=2048, **KNOBS[name])
            step, tokens, predicted = time_decoding(worker, config, costs, contexts, load.top_p)
            figures = {
                "step_ms": round(step * 1000, 2),
                "tokens_per_second": round(tokens / step),
                "share_of_bandwidth": round(_bytes(worker, config, contexts) / step / bandwidth, 3),
                "predicted_over_measured": round(predicted / step, 3),
            }
            yield f"{load.name}, {name}", figures


def _params(top_p: float) -> SamplingParams:
    return SamplingParams(temperature=0 if top_p == 1 else 0.8, top_p=top_p, ignore_eos=True)


def _bytes(worker: BuiltinWorker, config: EngineConfig, contexts: list[int]) -> float:
    """Return the bytes of weights and KV that one step must read."""
    target, draft = (
        each.weight_bytes + sum(contexts) * each.block_bytes / BLOCK_TOKENS
        for each in worker.footprints.values()
    )
    # A pass reads one row of an untied embedding for each token, not the whole table.
    shape = worker.library.shape
    unread = 0 if shape.tied else shape.vocabulary * shape.width * 2
    return target - unread + (config.tree_depth or config.max_k) * draft


def time_decoding(
    worker: BuiltinWorker, config: EngineConfig, costs: CostModel, contexts: list[int], top_p: float
) -> tuple[float, float, float]:
    """Return a step's seconds and tokens once every request decodes, and its predicted seconds."""
    engine, seen = worker.engine, []
    engine.reconfigure(config)
    engine.scheduler.reset()
    for seed, length in enumerate(contexts):
        prompt = np.random.default_rng(seed).integers(256, size=length).tolist()
        params = _params(top_p).replace(seed=seed, max_tokens=900)
        engine.scheduler.add(engine.request(prompt, params).request)

    def observe(step: list, output: Any) -> None:
        if (load := describe(step)).ks == (config.max_k,) * len(contexts):
            seen.append((time.perf_counter(), sum(map(len, output.tokens)), load))

    engine.scheduler.on_step.append(observe)
    while len(seen) < 4 + TIMED_STEPS:
        engine.step()
    engine.scheduler.on_step.remove(observe)
    engine.abort_all()
    times, tokens, loads = zip(*seen[-TIMED_STEPS:], strict=True)
    *device, host = costs.timer(config.draft, config.verify_chunk)(loads[TIMED_STEPS // 2])
    predicted = max(sum(device), host) if worker.overlaps else sum(device) + host
    return float(np.median(np.diff(times))), float(np.mean(tokens)), predicted


def attention(_: Path, toy: bool) -> Figures:
    """Time one layer's prefill attention over shuffled pages, beside torch's over whole tensors."""
    kernels = choose_kernels(DEVICE, torch.bfloat16, 128, fast=not toy)
    backends = [SDPBackend.FLASH_ATTENTION] + [SDPBackend.CUDNN_ATTENTION] * (not toy)
    random = partial(torch.randn, device=DEVICE, dtype=torch.bfloat16)
    for length in (64,) if toy else (2048, 8192, 32768):
        queries, cache = random(length, 32, 128), random(length // 16, 1, 2, 8, 16, 128)
        zeros = torch.zeros(length, dtype=torch.int32, device=DEVICE)
        starts, table = zeros.new_tensor([0, length]), torch.randperm(len(cache)).to(zeros)[None]
        batch = Batch(zeros, zeros, zeros, starts, starts[1:].clone(), table, zeros.long(), length)
        times = {"ours": typical_seconds(partial(kernels.attention, queries, cache, 0, batch))}
        whole = queries[None].transpose(1, 2), random(1, 8, length, 128), random(1, 8, length, 128)
        theirs = partial(scaled_dot_product_attention, *whole, is_causal=True, enable_gqa=True)
        for backend in backends:
            with sdpa_kernel(backend):
                times[backend.name.lower()] = typical_seconds(theirs)
        yield f"prefill of {length}, ms", {name: round(t * 1000, 3) for name, t in times.items()}


def transformers(folder: Path, toy: bool) -> Figures:
    """Time transformers' decoding, as a long answer less a short one. A static cache compiles."""
    config, tokens = AutoConfig.from_pretrained(save_shapes(folder, toy)[0]), 48
    with DEVICE:
        model: Any = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    def answer_seconds(batch: int, length: int, cache: str) -> float:
        prompts = torch.ones(batch, 32, dtype=torch.long, device=DEVICE)
        options = {"do_sample": False, "cache_implementation": cache, "pad_token_id": 0}
        options |= {"max_cache_len": 32 + tokens} if cache == "static" else {}
        lengths = {"min_new_tokens": length, "max_new_tokens": length}
        return seconds_of(lambda: model.generate(prompts, **lengths, **options))

    for name, cache in (("eager", "dynamic"), ("compiled", "static")):
        _, long, short = (answer_seconds(1, length, cache) for length in (8, tokens, 8))
        yield f"1 request, {name}, tokens/s", round((tokens - 8) / (long - short))


def study(folder: Path, toy: bool) -> Figures:
    """Run a whole study, on a model whose first layer serves as its draft."""
    wide = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16}
    shape = {"num_hidden_layers": 8} if toy else wide | {"num_hidden_layers": 24, "head_dim": 128}
    model = toy_models.toy_model("llama", 0, **shape).bfloat16()
    draft = toy_models.save(toy_models.first_layer(model), folder / "draft")
    settings = {
        "target": toy_models.save(model, folder / "target"),
        "memory": "256MiB" if toy else "8GiB",
        "budget": "60s",
        "workload": {"concurrency": 4, "max_tokens": 32 if toy else 128},
        "search": {"draft": ["ngram", draft], "trials": 60, "prefill_chunk": [128, 512]},
    }
    (folder / "study.yaml").write_text(yaml_text(settings))
    start = time.perf_counter()
    yield "exit code", run_study(folder / "study.yaml", folder / "study", RunOptions())
    yield "seconds", round(time.perf_counter() - start)
    result = StudyFolder(folder / "study").result()
    assert result is not None
    yield "verdict", result.verdict
    ratios = [f.predicted / f.measured for f in result.finalists if f.measured]
    yield "predicted over measured throughput", [round(ratio, 3) for ratio in ratios]


def tests(*_: object) -> Figures:
    command = [sys.executable, "-m", "pytest", "-q", "tests/runtime/test_cuda.py"]
    yield "exit code", subprocess.run(command, cwd=ROOT, check=False).returncode


PARTS = {part.__name__: part for part in (steps, attention, study, transformers, tests)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", action="append", choices=PARTS)
    parser.add_argument("--toy", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results/gpu.jsonl"))
    options, failed = parser.parse_args(), False
    if not options.toy and DEVICE.type != "cuda":
        parser.error("there is no CUDA device; add --toy to try the command on a CPU")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    device = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "cpu"
    for part in options.part or PARTS:
        with tempfile.TemporaryDirectory() as folder, options.out.open("a", buffering=1) as out:
            for name, value in PARTS[part](Path(folder), options.toy):
                print(f"{part}: {name}: {value}", flush=True)
                where = {"device": device, "toy": options.toy, "part": part}
                print(json.dumps(where | {"name": name, "value": value}), file=out)
                failed |= name == "exit code" and value != 0
        gc.collect()
        torch.cuda.empty_cache()
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
