"""This times jobs through the command line, HTTP and Python, at a usual size and ten times it.

python -m experiments.benchmarks.interfaces STUDY_DIR [--only commands|studies|generation]
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from experiments import toy_models
from experiments.benchmarks.grown import add_scrapes, add_trials, seconds_of
from experiments.benchmarks.servers import our_command, serving, stream_chats
from runtime import Engine, EngineConfig, SamplingParams
from tuner.report.view import StudyView
from tuner.storage.files import yaml_text
from tuner.workload.prompts import PACKAGED

SERVED = EngineConfig(
    target="HuggingFaceTB/SmolLM2-360M-Instruct", draft="HuggingFaceTB/SmolLM2-135M-Instruct", k=3
)
PROMPTS = [json.loads(line)["prompt"] for line in PACKAGED.read_text().splitlines()]
WORDS = " ".join(PROMPTS).split()

# A job's name, with its usual size, and a function from a factor on that size to the job's seconds.
Jobs = Iterator[tuple[str, Callable[[int], float]]]


def command(*arguments: Any, repeats: int = 3) -> float:
    words = [sys.executable, "-m", "tuner", *map(str, arguments)]
    run = partial(subprocess.run, words, check=True, capture_output=True)
    return median(seconds_of(run) for _ in range(repeats))


def texts(count: int, words: int) -> list[str]:
    """Return prompts that start unlike any other, so that no cache helps."""
    starts = (random.randrange(len(WORDS)) for _ in range(count))
    passages = (" ".join(WORDS[(at + i) % len(WORDS)] for i in range(words)) for at in starts)
    return [f"{random.random():.6f} {passage}" for passage in passages]


def prompt_file(scratch: Path, rows: int) -> Path:
    path = scratch / "prompts.jsonl"
    path.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts(rows, 40)))
    return path


def trace_file(scratch: Path, rows: int) -> Path:
    lines = (f"{row / 5:.3f},{row % 900 + 50},{row % 200 + 1}\n" for row in range(rows))
    path = scratch / "trace.csv"
    path.write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n" + "".join(lines))
    return path


def study_file(scratch: Path, **study: Any) -> Path:
    (scratch / "study.yaml").write_text(yaml_text(study))
    return scratch / "study.yaml"


def commands(folder: Path, scratch: Path, stack: ExitStack) -> Jobs:
    def grown(factor: int) -> Path:
        if not (copy := scratch / f"study-{factor}").exists():
            view = StudyView.of(Path(shutil.copytree(folder, copy)))
            add_trials(view, 320 * factor)
            add_scrapes(view, 864 * factor)
        return copy

    def dry_run(factor: int) -> float:
        workload = {"prompts": str(prompt_file(scratch, 10_000 * factor))}
        path = study_file(scratch, target=SERVED.target, workload=workload)
        return command("run", path, "--dry-run", repeats=1)

    yield "--help", lambda _: command("--help")
    yield "workload, 10,000 prompts", lambda n: command("workload", prompt_file(scratch, 10**4 * n))
    yield (
        "workload, 20,000 arrivals",
        lambda n: command("workload", trace_file(scratch, 20_000 * n)),
    )
    yield "run --dry-run, 10,000 prompts", dry_run
    yield "export, 320 trials", lambda n: command("export", grown(n), "--to=vllm", "--unverified")
    yield "report, 320 trials and 864 scrapes", lambda n: command("report", grown(n))
    yield "monitoring", lambda n: command("monitoring", "--study", grown(n), "--output", scratch)
    config = study_file(scratch, target=toy_models.save(toy_models.toy_model(), scratch / "toy"))
    url = stack.enter_context(serving(our_command(config), scratch / "log")).url
    yield "watch --once, 4 replicas", lambda n: command("watch", *[url] * 4 * n, "--once")
    yield (
        "the same with --study",
        lambda n: command("watch", *[url] * 4 * n, "--once", "--study", grown(1)),
    )


def studies(_: Path, scratch: Path, __: ExitStack) -> Jobs:
    """Time studies on toy models, so that the time is the tuner's own."""
    model = toy_models.toy_model()
    target = toy_models.save(model, scratch / "target")
    draft = toy_models.save(toy_models.first_layer(model), scratch / "draft")
    prompts = str(prompt_file(scratch, 1000))

    def run(trials: int = 320, **workload: int) -> float:
        search = {"draft": ["ngram", draft], "trials": trials, "rounds": 3}
        given = {"prompts": prompts, **workload}
        path = study_file(scratch, target=target, budget="1h", workload=given, search=search)
        return command("run", path, "--out", tempfile.mkdtemp(dir=scratch), repeats=1)

    yield "run, 320 trials", lambda n: run(trials=320 * n)
    yield "run, 24 recorded prompts", lambda n: run(record=24 * n)
    yield "run, 8 at a time", lambda n: run(concurrency=8 * n)


def generation(_: Path, scratch: Path, stack: ExitStack) -> Jobs:
    config = study_file(scratch, **SERVED.as_dict())
    url, engine = (
        stack.enter_context(serving(our_command(config), scratch / "log")).url,
        Engine(SERVED),
    )

    def in_python(prompts: list[str], **settings: Any) -> None:
        chats = [[{"role": "user", "content": text}] for text in prompts]
        engine.generate(chats, SamplingParams(temperature=0, **settings))

    def over_http(prompts: list[str], **settings: Any) -> None:
        stream_chats(url, prompts, len(prompts), **settings)

    def job(
        send: Callable[..., None], size: Callable[[int], tuple[int, int, int]], n: int
    ) -> float:
        requests, words, tokens = size(n)
        random.seed(f"{requests} {words} {tokens}")  # the same prompts for both
        prompts = texts(requests, words)
        return seconds_of(lambda: send(prompts, max_tokens=tokens, ignore_eos=True))

    sizes: dict[str, Callable[[int], tuple[int, int, int]]] = {
        "a prompt of 200 words": lambda n: (1, 200 * n, 8),
        "an answer of 32 tokens": lambda n: (1, 20, 32 * n),
        "4 requests at once": lambda n: (4 * n, 20, 16),
    }
    for send in (in_python, over_http):
        send(texts(1, 20), max_tokens=8)
    for name, size in sizes.items():
        yield f"Python, {name}", partial(job, in_python, size)
        yield f"HTTP, {name}", partial(job, over_http, size)


def main() -> None:
    groups = {group.__name__: group for group in (commands, studies, generation)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=groups)
    options = parser.parse_args()
    random.seed(0)
    for group in [groups[options.only]] if options.only else groups.values():
        with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
            for name, job in group(options.folder, Path(scratch), stack):
                print(f"| {name} | {job(1):.2f} | {job(10):.2f} |", flush=True)


if __name__ == "__main__":
    main()
