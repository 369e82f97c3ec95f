"""This times our server beside vLLM, llama-server and AMD PACE, all with one client.

    python -m experiments.benchmarks.peers CONFIG --peers DIR --prompts FILE

DIR holds bin/vllm, bin/llama-server, bin/pace-server, 1.7B.gguf (bf16) and 135M-q8.gguf. Each
setting of each peer first runs every scenario once. In each scenario, ours then takes turns with
the peer that had the most tokens per second, and with the one that had the quickest first token.
Only one server runs at a time; the others are suspended. The same command resumes.
"""

import argparse
import json
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from experiments.benchmarks.servers import Server, our_command, serving, stream_chats
from runtime.ports import free_port
from tuner.config.study import BUILT_IN_TARGET
from tuner.storage.folder import StudyFolder
from tuner.workload.prompts import sample_prompts

REPEATS = 3
LONG_PROMPT_CHARACTERS = 8400  # about 2,000 tokens of English
# PACE drafts only with models that were trained for parallel drafting, and SmolLM2 has none.
SETTINGS = [
    *(f"vllm k={k}" for k in (0, 2, 4)),
    *(f"vllm-eager k={k}" for k in (0, 4)),
    *(f"llama-server k={k}" for k in (0, 5)),
    "pace k=0",
]


class Scenario(NamedTuple):
    concurrency: int
    requests: int
    max_tokens: int
    temperature: float = 0
    prompts: str = "mixed"


SCENARIOS = {
    "1 at a time": Scenario(1, 5, 64),
    "8 at a time": Scenario(8, 8, 64),
    "temperature 0.8": Scenario(1, 3, 64, 0.8),
    "32 at a time": Scenario(32, 32, 12, prompts="short"),
    "2,000-token prompts": Scenario(1, 1, 32, prompts="long"),
}


def start_peer(name: str, options: argparse.Namespace) -> AbstractContextManager[Server]:
    (engine, _, k), folder, log = name.partition(" k="), options.peers, options.out / f"{name}.log"
    if engine == "pace":
        command = [f"{folder}/bin/pace-server", "--server_model", BUILT_IN_TARGET]
        command += ["--server_host", "127.0.0.1", "--server_port", str(free_port())]
        command += ["--kv_cache_type", "SLAB_POOL", "--kv_cache_memory_gb", "3"]
        command += ["--serve_type", "continuous_batch"]
        command += ["--numa_physcpubind", ",".join(map(str, sorted(os.sched_getaffinity(0))))]
        return serving(command, log, "--router_", "/v1/health")
    if engine == "llama-server":
        command = [f"{folder}/bin/llama-server", "-m", f"{folder}/1.7B.gguf"]
        command += ["-c", "8192", "-np", "32", "-kvu"]
        draft = ["-md", f"{folder}/135M-q8.gguf", "--spec-type", "draft-simple"]
        draft += ["--spec-draft-n-max", k]
    else:
        command = ["env", f"LD_PRELOAD={options.vllm_preload}", f"{folder}/bin/vllm", "serve"]
        command += [BUILT_IN_TARGET, "--dtype", options.vllm_dtype]
        command += ["--max-model-len", "4096", "--max-num-seqs", "32"]
        command += ["--enforce-eager"] * (engine == "vllm-eager")
        model = BUILT_IN_TARGET.replace("1.7B", "135M")
        settings = {"method": "draft_model", "model": model, "num_speculative_tokens": int(k)}
        draft = ["--speculative-config", json.dumps(settings)]
    return serving(command if k == "0" else command + draft, log)


def prompts_for(scenario: Scenario, texts: list[str], repeat: int) -> list[str]:
    """Return prompts that each start in their own way, so only the chat template is cached."""
    if scenario.prompts == "long":
        passage = "\n".join(texts[repeat:] + texts[:repeat])[:LONG_PROMPT_CHARACTERS]
        chosen = [f"{passage}\n\nSay what kinds of question these are."]
    else:
        pool = sorted(texts, key=len)[:32] if scenario.prompts == "short" else texts
        chosen = [
            pool[(repeat * scenario.requests + i) % len(pool)] for i in range(scenario.requests)
        ]
    # The tag differs between scenarios.
    tag = scenario.max_tokens + scenario.concurrency - 1 + round(10 * scenario.temperature)
    return [f"{repeat}{tag}. {text}" for text in chosen]


@contextmanager
def awake(server: Server) -> Iterator[None]:
    processes = [server.process, *server.process.children(recursive=True)]
    for process in processes:
        process.resume()
    try:
        for _ in range(25):  # Let it finish what it does while idle, unless it never rests.
            before = sum(sum(process.cpu_times()[:2]) for process in processes)
            time.sleep(0.2)
            if sum(sum(process.cpu_times()[:2]) for process in processes) - before < 0.05:
                break
        yield
    finally:
        for process in processes:
            process.suspend()


class Arena:
    """Our server stays up, with one peer at a time beside it.

    Each starts when it is first needed.
    """

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.folder = options, StudyFolder(options.out)
        self.texts = [item.content for item in sample_prompts(options.prompts, 0).items]
        self.stacks = {"ours": ExitStack(), "peer": ExitStack()}
        self.servers: dict[str, Server] = {}

    def server(self, name: str) -> Server:
        if name not in self.servers:
            options, stack = self.options, self.stacks["ours" if name == "ours" else "peer"]
            stack.close()
            server = self.servers[name] = stack.enter_context(
                serving(our_command(options.config), options.out / "ours.log")
                if name == "ours"
                else start_peer(name, options)
            )
            stack.callback(self.servers.pop, name)
            for process in (server.process, *server.process.children(recursive=True)):
                stack.callback(process.resume)
            first = stream_chats(server.url, ["Say hello."], 1, BUILT_IN_TARGET, max_tokens=6)
            with awake(server):
                # This leaves out of the timings whatever an engine prepares at its first batch.
                stream_chats(server.url, self.texts[:3], 3, BUILT_IN_TARGET, max_tokens=6)
            self.folder.write(f"start/{name}.json", float, server.start_seconds + first["ttft"])
        return self.servers[name]

    def time(self, name: str, scenario: Scenario, repeat: int, peer: str = "") -> dict[str, float]:
        """Time one server. Ours is timed afresh, on a new start, beside each `peer`."""

        def run() -> dict[str, float]:
            server, prompts = self.server(name), prompts_for(scenario, self.texts, repeat)
            settings: dict[str, Any] = {
                "model": BUILT_IN_TARGET,
                "max_tokens": scenario.max_tokens,
                "temperature": scenario.temperature,
                "seed": repeat,
            }
            with awake(server):  # llama-server filters by default; the others do not
                return stream_chats(
                    server.url, prompts, scenario.concurrency, **settings, top_k=0, top_p=1, min_p=0
                )

        timed = self.folder.cached(
            f"runs/{name} {peer} {tuple(scenario)} {repeat}.json", dict[str, float], run
        )
        print(name, scenario, repeat, timed, flush=True)
        return timed


def compare(arena: Arena, names: list[str]) -> dict[str, Any]:
    screened: dict[str, dict[str, dict[str, float]]] = {title: {} for title in SCENARIOS}
    for name in names:
        for title, scenario in SCENARIOS.items():
            # vLLM's CPU build garbles sampled answers when it has a draft model.
            if not scenario.temperature or "vllm" not in name or name.endswith("=0"):
                screened[title][name] = arena.time(name, scenario, REPEATS)
    report: dict[str, Any] = {"screening": screened} | {title: {} for title in SCENARIOS}
    duels = sorted(
        (best(timed, key=lambda name: timed[name][figure]), title, figure)
        for title, timed in screened.items()
        for figure, best in (("tokens_per_second", max), ("ttft", min))
    )
    for peer, title, figure in duels:
        if peer not in arena.servers:
            arena.stacks["ours"].close()  # or its prefix cache would hold these prompts
        pairs = [
            [arena.time(n, SCENARIOS[title], repeat, peer)[figure] for n in ("ours", peer)]
            for repeat in range(REPEATS)
        ]
        ours, theirs = map(median, zip(*pairs, strict=True))
        ratios = sorted(round(a / b, 2) for a, b in pairs)
        report[title][figure] = {"ours": ours, peer: theirs, "ratios": ratios}
    starts = {name: arena.folder.read(f"start/{name}.json", float) for name in ("ours", *names)}
    return report | {"seconds from command to first token": starts}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--peers", type=Path, required=True)
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--settings", nargs="+", default=SETTINGS)
    parser.add_argument(
        "--vllm-preload", default="", help="tcmalloc and Intel's OpenMP, as vLLM's docs advise"
    )
    parser.add_argument(
        "--vllm-dtype", default="bfloat16", help="float32 is far quicker without bf16 instructions"
    )
    parser.add_argument("--out", type=Path, default=Path("benchmark-results/peers"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    arena = Arena(options)
    with arena.stacks["ours"], arena.stacks["peer"]:
        report = json.dumps(compare(arena, options.settings), indent=2)
    (options.out / "report.json").write_text(report)
    print(report)


if __name__ == "__main__":
    main()
