"""This runs the GPU tests and a small study, and times steps against the card's bandwidth.

    python experiments/benchmarks/gpu.py [--toy] [--out FILE]

`--toy` runs every part at a size that suits a CPU. Its figures mean nothing.
"""

import argparse
import gc
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

from experiments import toy_models
from runtime import EngineConfig, SamplingParams
from runtime.models.weights import random_weights
from tuner.backends.builtin.worker import BuiltinWorker
from tuner.commands.options import RunOptions
from tuner.commands.run import run_study
from tuner.replay.costs import CostModel
from tuner.storage.files import yaml_text
from tuner.storage.folder import StudyFolder
from tuner.workload.windows import Job, Window

TIME_LIMIT_SECONDS = 8 * 60
COMPILE_SECONDS = 100  # allowed for transformers to compile one batch size
ACCEPTANCE, K = 0.8, 4
PROMPT_TOKENS = 32

_LLAMA = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
SHAPES: dict[str, dict[str, Any]] = {
    "target": _LLAMA
    | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "head_dim": 128},
    "draft": _LLAMA
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "head_dim": 64}
    | {"tie_word_embeddings": True},
}


def seconds_of(scheduled: Callable[[], Any]) -> float:
    synchronize = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    synchronize()
    start = time.perf_counter()
    scheduled()
    synchronize()
    return time.perf_counter() - start


def copy_bandwidth(device: torch.device, size: int) -> float:
    """Return bytes per second, counting both the read and the write."""
    source = torch.ones(size // 4, device=device)
    copy = source.clone()
    return (
        2
        * size
        * 8
        / min(seconds_of(lambda: [copy.copy_(source) for _ in range(8)]) for _ in range(5))
    )


def small_study(folder: Path) -> dict[str, Any]:
    model = toy_models.toy_model(num_hidden_layers=8)
    draft = toy_models.save(toy_models.first_layer(model), folder / "small-draft")
    study = {
        "target": toy_models.save(model, folder / "small-target"),
        "memory": "256MiB",
        "budget": "60s",
        "workload": {"concurrency": 4, "max_tokens": 32, "record": 8, "requests": 8},
        "search": {
            "draft": ["ngram", draft],
            "trials": 40,
            "rounds": 3,
            "prefill_chunk": [128, 512],
        },
    }
    (folder / "study.yaml").write_text(yaml_text(study))
    code = run_study(folder / "study.yaml", folder / "study", RunOptions())
    result = StudyFolder(folder / "study").result()
    assert result is not None
    return {"exit_code": code, "verdict": result.verdict, "trials": result.trials}


def time_runtime(
    paths: dict[str, str], batches: list[int], tokens: int, bandwidth: float
) -> list[dict]:
    base = EngineConfig(target=paths["target"], dtype="bfloat16", max_batch=max(batches))
    chunk = max(batches) * PROMPT_TOKENS
    worker = BuiltinWorker(base, [paths["draft"]], chunk, random_weights)
    worker.load()
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    profile = [t for draft in ("none", paths["draft"]) for t in worker.profile(draft, params)]
    costs = CostModel.fit(profile, worker.padded)

    # A pass reads one row of an untied embedding for each token, not the whole table.
    shape = worker.library.shape
    target_bytes, draft_bytes = (worker.footprints[path].weight_bytes for path in paths.values())
    target_bytes -= 0 if shape.tied else shape.vocabulary * shape.width * 2
    plain = worker.base.replace(prefill_chunk=chunk)
    rates = [ACCEPTANCE ** (position + 1) for position in range(K)]
    drafted = plain.replace(
        draft=paths["draft"], k=K, verification="synthetic", synthetic_acceptance=rates
    )
    rows = []
    for config, weights in ((plain, target_bytes), (drafted, target_bytes + K * draft_bytes)):
        for batch in batches:
            step, gained, error = time_decoding(worker, config, costs, batch, params)
            rows.append(
                {
                    "engine": "ours, plain" if config is plain else f"ours, k = {K}",
                    "batch": batch,
                    "tokens_per_second": gained / step,
                    "step_ms": step * 1000,
                    "share_of_bandwidth": weights / step / bandwidth,
                    "predicted_over_measured": error,
                }
            )
    return rows


def time_decoding(
    worker: BuiltinWorker,
    config: EngineConfig,
    costs: CostModel,
    batch: int,
    params: SamplingParams,
) -> tuple[float, float, float]:
    """Time the steps in which the whole batch decodes.

    Return the seconds and the tokens of each, and the cost model's time over the real one.
    """
    jobs = [
        Job(0, [index + 1] * PROMPT_TOKENS, params.replace(seed=index), 0, None)
        for index in range(batch)
    ]
    seen: list[tuple[float, int]] = []
    worker.on_step = lambda _, __, output: seen.append(
        (time.perf_counter(), sum(map(len, output.tokens)))
    )
    worker.take_timings()
    worker.measure(config, Window(jobs, batch, []))
    loads = [timing.load for timing in worker.take_timings()]
    seen = seen[-len(loads) :]
    timer = costs.timer(config.draft, config.verify_chunk)
    full = [i for i, load in enumerate(loads) if i > 2 and load.ks == (config.max_k,) * batch]
    step = median(seen[i][0] - seen[i - 1][0] for i in full)
    phases = [timer(loads[i]) for i in full]
    predicted = median(max(sum(p[:3]), p[3]) if worker.overlaps else sum(p) for p in phases)
    return step, sum(seen[i][1] for i in full) / len(full), predicted / step


def time_transformers(
    path: str, device: torch.device, batches: list[int], tokens: int, deadline: float
) -> list[dict]:
    """Time decoding alone, as a long answer less a short one.

    With a static cache, `generate` compiles the decode step on a GPU.
    """
    with device:
        model: Any = AutoModelForCausalLM.from_config(
            AutoConfig.from_pretrained(path), dtype=torch.bfloat16
        )

    def answer_seconds(batch: int, length: int, cache: str) -> float:
        prompts = torch.ones(batch, PROMPT_TOKENS, dtype=torch.long, device=device)
        options = {"do_sample": False, "cache_implementation": cache, "pad_token_id": 0}
        options |= {"max_cache_len": PROMPT_TOKENS + tokens} if cache == "static" else {}
        lengths = {"min_new_tokens": length, "max_new_tokens": length}
        return seconds_of(lambda: model.eval().generate(prompts, **lengths, **options))

    rows = []
    for name, cache in (("transformers, eager", "dynamic"), ("transformers, compiled", "static")):
        for batch in batches:
            rate = None
            if cache == "dynamic" or time.monotonic() + COMPILE_SECONDS < deadline:
                answer_seconds(batch, 8, cache)
                long, short = (answer_seconds(batch, length, cache) for length in (tokens, 8))
                rate = batch * (tokens - 8) / (long - short)
            rows.append({"engine": name, "batch": batch, "tokens_per_second": rate})
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results/gpu.json"))
    options = parser.parse_args()
    if not options.toy and not torch.cuda.is_available():
        parser.error("there is no CUDA device; add --toy to try the command on a CPU")
    start, device = time.monotonic(), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    batches, tokens = ([1, 8], 48) if options.toy else ([1, 8, 32, 128], 96)
    report: dict[str, Any] = {"toy": options.toy, "torch": torch.__version__}

    def note(key: str, value: Any) -> None:
        """Save after every part, so that a run cut short keeps what it measured."""
        report[key], report["seconds"] = value, round(time.monotonic() - start)
        options.out.parent.mkdir(parents=True, exist_ok=True)
        options.out.write_text(json.dumps(report, indent=2))
        print(f"{key}: {json.dumps(value, indent=2)}", flush=True)
        gc.collect()
        torch.cuda.empty_cache()

    tests = [sys.executable, "-m", "pytest", "-q", "tests/runtime/test_cuda.py"]
    note("tests_exit_code", subprocess.run(tests, cwd=ROOT, check=False).returncode)
    with tempfile.TemporaryDirectory() as scratch:
        note("study", small_study(Path(scratch)))
        paths = {name: str(Path(scratch, name)) for name in SHAPES}
        for name, shape in SHAPES.items():
            toy_models.toy_config(**({} if options.toy else shape)).save_pretrained(paths[name])
            toy_models.save_tokenizer(Path(paths[name]))
        note("device", torch.cuda.get_device_name() if device.type == "cuda" else "cpu")
        note("copy_bytes_per_second", copy_bandwidth(device, 2**26 if options.toy else 2**31))
        note("runtime", time_runtime(paths, batches, tokens, report["copy_bytes_per_second"]))
        deadline = start + TIME_LIMIT_SECONDS
        note("peers", time_transformers(paths["target"], device, batches, tokens // 2, deadline))

    plain, drafted = (row for row in report["runtime"] if row["batch"] == 1)
    peer = max(row["tokens_per_second"] or 0 for row in report["peers"] if row["batch"] == 1)
    note(
        "at batch 1",
        {
            "plain decoding's share of the bandwidth (target 0.85)": plain["share_of_bandwidth"],
            "speculative step over its weights' read time at that rate (target 1.1)": (
                plain["share_of_bandwidth"] / drafted["share_of_bandwidth"]
            ),
            "speedup over transformers' fastest mode (target 2)": drafted["tokens_per_second"]
            / peer,
        },
    )
    errors = [abs(row["predicted_over_measured"] - 1) for row in report["runtime"]]
    note("worst error in a predicted step time (target 0.1)", max(errors))
    return report["tests_exit_code"] or report["study"]["exit_code"]


if __name__ == "__main__":
    sys.exit(main())
