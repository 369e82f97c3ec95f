"""This serves a tuned config and its baseline to more clients than it was tuned for.

python -m experiments.benchmarks.beyond_tuned_load TUNED.yaml [--clients N ...] [--pairs N]
"""

import argparse
import tempfile
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from experiments.benchmarks.servers import our_command, serving, stream_chats
from runtime.config import EngineConfig
from tuner.measure.statistics import Estimate, Ratio
from tuner.report.words import speedup_text
from tuner.storage.files import yaml_text
from tuner.workload.prompts import PACKAGED, sample_prompts

WAVES = 2  # Each client sends this many requests.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--clients", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--pairs", type=int, default=4)
    parser.add_argument("--prompts", type=Path, default=PACKAGED)
    options = parser.parse_args()
    texts = cycle(str(item.content) for item in sample_prompts(options.prompts, 1).items)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        plain = Path(scratch, "plain.yaml")
        plain.write_text(
            yaml_text(EngineConfig.load(options.config).replace(draft="none").as_dict())
        )
        urls = [
            stack.enter_context(serving(our_command(path), Path(scratch, f"{side}.log"))).url
            for side, path in enumerate((options.config, plain))
        ]
        for url in urls:
            stream_chats(url, ["Hello"] * 4, 2, max_tokens=8)
        for clients in options.clients:
            rates = np.zeros((2, options.pairs))
            for pair in range(options.pairs):
                prompts = list(islice(texts, WAVES * clients))
                for side in (pair % 2, 1 - pair % 2):
                    served = stream_chats(urls[side], prompts, clients, max_tokens=64)
                    rates[side, pair] = served["tokens_per_second"]
            ratio = Ratio.of(*(np.stack([np.ones_like(x), 1 / x], -1)[:, None] for x in rates))
            speedup = Estimate(ratio.centre, options.pairs, ratio.error).interval(0.05)
            tuned, without = rates.mean(1)
            print(
                f"{clients} clients: {tuned:.1f} tokens/s against {without:.1f}, "
                f"{speedup_text(speedup)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
