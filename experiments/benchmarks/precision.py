"""This compares our bf16 logits and transformers' with transformers' fp32 logits.

    python -m experiments.benchmarks.precision CONFIG --prompts FILE

It also counts the answers that the config's speculation changes.
"""

import argparse
import json
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from runtime import Engine, EngineConfig, SamplingParams
from runtime.execution.teacher_forcing import teacher_force
from runtime.request import Request
from tuner.workload.prompts import sample_prompts

PROMPTS = 8
GREEDY = SamplingParams(temperature=0, max_tokens=48)


@torch.inference_mode()
def distances(engine: Engine, prompts: list[list[int]]) -> dict[str, dict[str, float]]:
    """Return how far each side's logits are from fp32's, along our answers to `prompts`."""
    texts = [p + a.tokens for p, a in zip(prompts, engine.generate(prompts, GREEDY), strict=True)]
    target, pairs = engine.library.target, list(zip(prompts, texts, strict=True))

    def theirs(dtype: torch.dtype) -> Tensor:
        model = AutoModelForCausalLM.from_pretrained(engine.config.target, dtype=dtype)
        return torch.cat([model(torch.tensor([t])).logits[0, len(p) - 1 : -1] for p, t in pairs])

    ours = [
        rows.logits
        for prompt, text in pairs
        for rows, _, _ in teacher_force(
            target, Request(text, GREEDY), len(prompt), target.shape.vocabulary
        )
    ]
    exact = theirs(torch.float32)
    return {
        name: {
            "mean error": float((logits - exact).abs().mean()),
            "largest error": float((logits - exact).abs().max()),
            "same top token": float((logits.argmax(1) == exact.argmax(1)).float().mean()),
        }
        for name, logits in {
            "ours": torch.cat(ours),
            "transformers": theirs(torch.bfloat16),
        }.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--prompts", type=Path, required=True)
    options = parser.parse_args()
    engine = Engine(EngineConfig.load(options.config))
    items = sample_prompts(options.prompts, 0).items[:PROMPTS]
    prompts = [engine.encode([{"role": "user", "content": item.content}]) for item in items]
    asked = [
        (p, each) for p in prompts for each in (GREEDY, GREEDY.replace(temperature=0.8, seed=1))
    ]
    alone = [engine.generate([prompt], params)[0].tokens for prompt, params in asked]
    engine.reconfigure(engine.config.without_draft())
    plain = engine.generate([prompt for prompt, _ in asked], [params for _, params in asked])
    same = sum(tokens == answer.tokens for tokens, answer in zip(alone, plain, strict=True))
    report = {"identical answers": f"{same} of {len(asked)}", **distances(engine, prompts)}
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
