"""This measures what each knob is worth, and how well replay predicts it.

python -m experiments.benchmarks.knobs --prompts FILE [--repeats N]
"""

import argparse
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from runtime import EngineConfig
from runtime.models.checkpoint import Checkpoint
from tuner.backends.builtin.worker import BuiltinWorker
from tuner.config.labels import label
from tuner.config.study import BUILT_IN_TARGET, Load, Workload
from tuner.measure.scoring import summarise
from tuner.replay.costs import CostModel
from tuner.replay.record import Record
from tuner.replay.simulator import Simulator
from tuner.workload.corpus import build_corpus
from tuner.workload.prompts import Item, Sample, sample_prompts
from tuner.workload.windows import Window, make_window

DRAFT = BUILT_IN_TARGET.replace("1.7B", "135M")
WORKLOAD = Workload(max_tokens=48, record=8)
EDITS = [
    "Repeat this code with `qty` renamed to `n`:\n"
    "def restock(shelf, sku, qty):\n    old = shelf.levels.get(sku, 0)\n"
    "    shelf.levels[sku] = old + qty\n    shelf.audit.append((sku, old, qty))",
    "Copy this notice exactly, changing only Tuesday to Friday:\nThe Harlow Road depot shuts at "
    "17:45 on Tuesday; gate 4B stays open for vans 212, 340 and 518 until the stock count ends.",
]


def useless_draft(folder: Path) -> str:
    """Save a model with the draft's shape and tokenizer, and random weights."""
    source = Checkpoint(DRAFT).folder
    for file in source.glob("*.json"):
        shutil.copyfile(file, folder / file.name)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(source)).save_pretrained(folder)
    return str(folder)


def contests(
    worker: BuiltinWorker, costs: CostModel, items: list[Item], drafts: list[str], copying: bool
) -> Iterator[tuple[str, Simulator, Window, list[EngineConfig]]]:
    sample = Sample(items * 2, 0, {}, 0, {}, {})  # half of a sample is recorded
    prompts = build_corpus(sample, WORKLOAD, worker.tokenizer, 2048, 0).recorded
    for prompt in prompts:
        prompt.shared = prompt.head
    answers = worker.answer(prompts, 16)
    pairs = list(zip(prompts, answers, strict=True))
    record = Record(
        prompts, answers, {d: [worker.guess(d, *pair) for pair in pairs] for d in drafts}
    )
    simulator = Simulator(record, costs, worker.footprints, worker.overlaps)
    base = worker.base.replace(draft=DRAFT)

    def best(window: Window, configs: Iterator[EngineConfig]) -> EngineConfig:
        return min(configs, key=lambda config: simulator.run(config, window).seconds)

    for concurrency, size in [(1, 2)] if copying else [(1, 4), (2, 4), (4, 4), (8, 8)]:
        window = make_window(Load("concurrency", concurrency), WORKLOAD, prompts, 2048, size, 0, 0)
        fixed = best(window, (base.replace(k=k) for k in range(9)))
        configs = [fixed, base.replace(k="auto")]
        if copying:
            hybrid = best(window, (fixed.replace(copy_from=match) for match in (2, 3, 5)))
            lookups = (
                best(window, (base.replace(draft=d, k=k) for k in range(1, 9)))
                for d in ("ngram", "suffix")
            )
            configs = [fixed, hybrid, *lookups]
        elif concurrency == 1:
            trees = (
                base.replace(k=k, tree_depth=depth) for k in range(4, 12) for depth in range(3, 7)
            )
            configs += [best(window, trees), worker.base, base.replace(draft=drafts[1], k="auto")]
        yield (
            f"{'editing' if copying else 'chat'}, {concurrency} at a time",
            simulator,
            window,
            configs,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    chat = [item for item in sample_prompts(options.prompts, 0).items if len(item.content) < 250][
        :8
    ]
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "useless")).mkdir()
        drafts = [DRAFT, useless_draft(folder)]
        worker = BuiltinWorker(EngineConfig(target=BUILT_IN_TARGET), drafts, 512)
        worker.load()
    params = (
        build_corpus(Sample(chat, 0, {}, 0, {}, {}), WORKLOAD, worker.tokenizer, 2048, 0)
        .recorded[0]
        .params
    )
    costs = CostModel.fit(
        [t for d in ("none", *drafts) for t in worker.profile(d, params)], worker.padded
    )
    for items, copying in (
        (chat, False),
        ([Item(text, False, "edit", {}) for text in EDITS], True),
    ):
        for title, simulator, window, configs in contests(worker, costs, items, drafts, copying):
            rounds = [
                [worker.measure(config, window) for config in configs]
                for _ in range(options.repeats)
            ]
            for config, runs in zip(configs, zip(*rounds, strict=True), strict=True):
                measured = summarise(runs, [])["throughput"]
                predicted = summarise([simulator.run(config, window)], [])["throughput"]
                drafting = sum(run.phase_seconds[0] for run in runs) / sum(r.seconds for r in runs)
                steps = runs[0].counters.steps, simulator.run(config, window).counters.steps
                figures = f"{measured=:.2f}, {predicted=:.2f} tokens/s; {drafting=:.1%}; {steps=}"
                print(f"{title}: {label(config)}: {figures}", flush=True)


if __name__ == "__main__":
    main()
