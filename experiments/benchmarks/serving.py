"""This measures what HTTP costs the server, and soaks it.

python -m experiments.benchmarks.serving overhead [--config FILE]
python -m experiments.benchmarks.serving soak
"""

import argparse
import asyncio
import json
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from experiments import toy_models
from experiments.benchmarks.servers import Server, our_command, serving, stream_chats
from runtime import Engine, EngineConfig, SamplingParams
from tuner.storage.files import replace_file, yaml_text
from tuner.workload.prompts import PACKAGED, sample_prompts

REPEATS, MAX_TOKENS = {1: 12, 8: 3}, 64  # many pairs, so that the machine's drift cancels
SOAK_REQUESTS, CONNECTIONS = 2000, 64


def overhead(config: EngineConfig, folder: Path) -> dict[str, Any]:
    """Run the same prompts in turns, in process and streamed over HTTP."""
    prompts = [item.content for item in sample_prompts(PACKAGED, 0).items]
    engine, params = Engine(config), SamplingParams(temperature=0, max_tokens=MAX_TOKENS)
    (folder / "config.yaml").write_text(yaml_text(config.as_dict()))

    def in_process(batch: list[str], concurrency: int) -> float:
        while engine.use_idle_time():  # The server does the same meanwhile.
            pass
        chats, start = [[{"role": "user", "content": text}] for text in batch], time.perf_counter()
        groups = (chats[first : first + concurrency] for first in range(0, len(chats), concurrency))
        tokens = sum(
            answer.output_tokens for group in groups for answer in engine.generate(group, params)
        )
        return tokens / (time.perf_counter() - start)

    report: dict[str, Any] = {}
    with serving(our_command(folder / "config.yaml"), folder / "log") as server:
        first = stream_chats(server.url, [prompts.pop()], 1, max_tokens=4)["ttft"]
        report["seconds from command to first token"] = server.start_seconds + first
        in_process([prompts.pop()], 1)
        for concurrency, repeats in REPEATS.items():
            pairs = []
            for _ in range(repeats):
                batch = [prompts.pop() for _ in range(concurrency)]
                served = stream_chats(server.url, batch, concurrency, max_tokens=MAX_TOKENS)
                pairs.append((served["tokens_per_second"], in_process(batch, concurrency)))
            ratio = median(http / direct for http, direct in pairs)
            report[f"{concurrency} at a time"] = {"http, in process": pairs, "median ratio": ratio}
    return report


async def _soak_request(client: httpx.AsyncClient, index: int, wanted: dict[int, str]) -> str:
    rng, seed = random.Random(index), index % len(wanted)
    kind = rng.choices(["whole", "streamed", "disconnect", "bad"], [4, 4, 1, 1])[0]
    body = _soak_body(seed) | {"stream": kind != "whole"}
    if kind == "bad":
        body |= rng.choice([{"top_p": 7}, {"prompt": [-1]}, {"max_tokens": 10**6}, {"echo": True}])
    async with client.stream("POST", "/v1/completions", json=body) as reply:
        if kind == "disconnect":
            return kind
        lines = [line.removeprefix("data: ") async for line in reply.aiter_lines()]
    if kind == "bad":
        return "refused" if reply.status_code == 400 else "LOST"
    chunks = [json.loads(line) for line in lines if line.startswith("{")]
    text = "".join(choice["text"] for chunk in chunks for choice in chunk.get("choices", ()))
    return f"{kind}, right" if text == wanted[seed] else "LOST"


def _soak_body(seed: int) -> dict[str, Any]:
    kinds: list[dict] = [
        {"temperature": 0},
        {"top_p": 0.9},
        {"frequency_penalty": 1},
        {"logprobs": 2},
    ]
    return {
        "prompt": f"{seed} " * (1 + seed),
        "seed": seed,
        "max_tokens": 8 + seed,
        **kinds[seed % 4],
    }


async def _soak(
    server: Server, path: Path, configs: list[str], wanted: dict[int, str], total: int
) -> dict:
    outcomes: Counter[str] = Counter()
    indices = iter(range(total))
    memory: list[int] = []

    async def connection(client: httpx.AsyncClient) -> None:
        for index in indices:
            if index % (total // 20) == 0:
                replace_file(path, configs[len(memory) % len(configs)].encode())
                server.process.send_signal(signal.SIGHUP)
                memory.append(round(server.process.memory_info().rss / 2**20))
            outcomes.update([await _soak_request(client, index, wanted)])

    async with httpx.AsyncClient(base_url=server.url, timeout=120) as client:
        await asyncio.gather(*(connection(client) for _ in range(CONNECTIONS)))
    return {"outcomes": dict(outcomes), "memory in MiB at each reload": memory}


def soak(folder: Path, total: int = SOAK_REQUESTS) -> dict[str, Any]:
    """Soak the server on toy models, so that it is the busy part.

    Every valid answer is compared with the engine's own without speculation.
    """
    model = toy_models.toy_model()
    draft = toy_models.save(toy_models.first_layer(model), folder / "draft")
    base = EngineConfig(target=toy_models.save(model, folder / "target"), memory="6MiB")
    bodies = [_soak_body(seed) for seed in range(50)]
    answers = Engine(base).generate(
        [b.pop("prompt") for b in bodies], [SamplingParams(**b) for b in bodies]
    )
    changes: list[dict] = [
        {"draft": draft},
        {"draft": draft, "draft_kv_share": 0.1, "k": 2},
        {"draft": "ngram"},
    ]
    configs = [*(yaml_text(base.replace(**change).as_dict()) for change in changes), "k: ["]
    path = folder / "config.yaml"
    path.write_text(configs[0])
    with serving(our_command(path), folder / "log") as server:
        wanted = {seed: answer.text for seed, answer in enumerate(answers)}
        report = asyncio.run(_soak(server, path, configs, wanted, total))
        for _ in range(100):  # the last disconnects may still be on their way
            families = text_string_to_metric_families(httpx.get(f"{server.url}/metrics").text)
            left = {
                f.name: f.samples[0].value
                for f in families
                if "usage" in f.name or "num_requests" in f.name
            }
            if not any(left.values()):
                break
            time.sleep(0.1)
    log = (folder / "log").read_text()
    counts = {"reloads": log.count("Reloaded"), "reloads refused": log.count("Kept the running")}
    return report | counts | {"tracebacks": log.count("Traceback"), "left at the end": left}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["overhead", "soak"])
    parser.add_argument("--config", type=Path, default=Path("experiments/configs/smollm2-cpu.yaml"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        config = EngineConfig.load(options.config)
        report = soak(Path(scratch)) if options.part == "soak" else overhead(config, Path(scratch))
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
