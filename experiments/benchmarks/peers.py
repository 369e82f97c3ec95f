"""This times our server beside vLLM and llama-server, all with one client.

    python -m experiments.benchmarks.peers CONFIG --peers DIR --prompts FILE

DIR holds bin/vllm, bin/llama-server, 1.7B.gguf (bf16) and 135M-q8.gguf. A short screening finds the
best peer and k at one request and at eight. Ours and that peer then take turns. Only one server
runs at a time; the others are suspended. The same command resumes.
"""

import argparse
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from experiments.benchmarks.servers import Server, our_command, serving, stream_chats
from tuner.config.study import BUILT_IN_TARGET
from tuner.storage.folder import StudyFolder
from tuner.workload.prompts import sample_prompts

REPEATS = 3
LONG_PROMPT_CHARACTERS = 8400  # about 2,000 tokens of English


class Scenario(NamedTuple):
    concurrency: int
    requests: int
    max_tokens: int
    temperature: float = 0
    prompts: str = "mixed"


SCREENING = {1: Scenario(1, 2, 32), 8: Scenario(8, 8, 24, prompts="short")}
SCENARIOS = {
    "1 at a time": Scenario(1, 3, 64),
    "8 at a time": Scenario(8, 8, 64),
    "temperature 0.8": Scenario(1, 2, 48, 0.8),
    "32 at a time": Scenario(32, 32, 12, prompts="short"),
    "2,000-token prompts": Scenario(1, 1, 32, prompts="long"),
}


def peer_command(name: str, peers: Path, vllm_dtype: str) -> list[str]:
    engine, _, k = name.partition(" k=")
    if engine == "llama-server":
        command = [
            f"{peers}/bin/llama-server",
            "-m",
            f"{peers}/1.7B.gguf",
            "-c",
            "8192",
            "-np",
            "32",
            "-kvu",
        ]
        draft = [
            "-md",
            f"{peers}/135M-q8.gguf",
            "--spec-type",
            "draft-simple",
            "--spec-draft-n-max",
            k,
        ]
    else:
        command = [
            f"{peers}/bin/vllm",
            "serve",
            BUILT_IN_TARGET,
            "--dtype",
            vllm_dtype,
            "--enforce-eager",
        ]
        command += ["--max-model-len", "4096", "--max-num-seqs", "32"]
        model = BUILT_IN_TARGET.replace("1.7B", "135M")
        settings = {"method": "draft_model", "model": model, "num_speculative_tokens": int(k)}
        draft = ["--speculative-config", json.dumps(settings)]
    return command if k == "0" else command + draft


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
    tag = scenario.max_tokens + scenario.concurrency - 1  # it differs between scenarios
    return [f"{repeat}{tag}. {text}" for text in chosen]


@contextmanager
def awake(server: Server) -> Iterator[None]:
    processes = [server.process, *server.process.children(recursive=True)]
    for process in processes:
        process.resume()
    try:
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
            ours = name == "ours"
            command = (
                our_command(options.config)
                if ours
                else peer_command(name, options.peers, options.vllm_dtype)
            )
            server = self.servers[name] = stack.enter_context(
                serving(command, options.out / f"{name}.log")
            )
            stack.callback(self.servers.pop, name)
            for process in (server.process, *server.process.children(recursive=True)):
                stack.callback(process.resume)
            with awake(server):
                first = stream_chats(server.url, ["Say hello."], 1, max_tokens=6)["ttft"]
            self.folder.write(f"start/{name}.json", float, server.start_seconds + first)
        return self.servers[name]

    def time(self, name: str, scenario: Scenario, repeat: int) -> dict[str, float]:
        def run() -> dict[str, float]:
            server, prompts = self.server(name), prompts_for(scenario, self.texts, repeat)
            settings = {
                "max_tokens": scenario.max_tokens,
                "temperature": scenario.temperature,
                "seed": repeat,
            }
            with awake(server):  # llama-server filters by default; the others do not
                return stream_chats(
                    server.url, prompts, scenario.concurrency, **settings, top_k=0, top_p=1, min_p=0
                )

        timed = self.folder.cached(
            f"runs/{name} {tuple(scenario)} {repeat}.json", dict[str, float], run
        )
        print(name, scenario, repeat, timed, flush=True)
        return timed


def compare(arena: Arena, names: list[str]) -> dict[str, Any]:
    screened = {
        name: {
            load: arena.time(name, each, REPEATS)["tokens_per_second"]
            for load, each in SCREENING.items()
        }
        for name in names
    }
    report: dict[str, Any] = {"screening": screened}
    rivals = {}
    for title, scenario in SCENARIOS.items():
        # vLLM's CPU build garbles sampled answers when it has a draft model.
        sound = [n for n in names if not scenario.temperature or "llama" in n or n.endswith("=0")]
        rivals[title] = max(sound, key=lambda name: screened[name][min(scenario.concurrency, 8)])
    for title in sorted(SCENARIOS, key=lambda title: list(rivals.values()).index(rivals[title])):
        pairs = [
            [arena.time(n, SCENARIOS[title], repeat) for n in ("ours", rivals[title])]
            for repeat in range(REPEATS)
        ]
        report[title] = {"peer": rivals[title]}
        for figure in ("tokens_per_second", "ttft"):
            ours, theirs = ([timed[figure] for timed in side] for side in zip(*pairs, strict=True))
            ratios = sorted(round(a / b, 2) for a, b in zip(ours, theirs, strict=True))
            report[title][figure] = {"ours": median(ours), "peer": median(theirs), "ratios": ratios}
    starts = {name: arena.folder.read(f"start/{name}.json", float) for name in ("ours", *names)}
    return report | {"seconds from command to first token": starts}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--peers", type=Path, required=True)
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--llama-k", type=int, nargs="*", default=[0, 2, 3, 5])
    parser.add_argument("--vllm-k", type=int, nargs="*", default=[0, 3, 5])
    parser.add_argument(
        "--vllm-dtype", default="bfloat16", help="float32 is far quicker without bf16 instructions"
    )
    parser.add_argument("--out", type=Path, default=Path("benchmark-results/peers"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    names = [f"llama-server k={k}" for k in options.llama_k] + [
        f"vllm k={k}" for k in options.vllm_k
    ]
    arena = Arena(options)
    with arena.stacks["ours"], arena.stacks["peer"]:
        report = json.dumps(compare(arena, names), indent=2)
    (options.out / "report.json").write_text(report)
    print(report)


if __name__ == "__main__":
    main()
