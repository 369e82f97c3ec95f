"""This times replay on one core, and the sampling of a very large prompt file.

python -m experiments.benchmarks.scale STUDY_DIR [--gigabytes 1]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tuner.report.view import StudyView
from tuner.workload.prompts import PACKAGED


def replay_rates(folder: Path) -> dict[str, int]:
    view, rates = StudyView.of(folder), {}
    predictor, lead = view.predictor, view.lead
    assert predictor and lead, "run a study in that folder first"
    for concurrency in (1, 8, 64):
        loaded = predictor.with_load(concurrency=concurrency, requests=512)
        window = loaded.windows(loaded.study.workload.loads[0])[0]
        chain = lead.replace(k=5, tree_depth=0, copy_from=0)
        kinds = {
            "plain": chain.without_draft(),
            "chain": chain,
            "tree": chain.replace(tree_depth=4),
        }
        for name, config in kinds.items():
            predictor.simulator.run(config, window)  # fills the caches that all trials share
            start = time.process_time()
            steps = predictor.simulator.run(config, window).counters.request_steps
            rates[f"{name}, {concurrency} at a time"] = round(steps / (time.process_time() - start))
    return rates


def sampling_cost(size: float) -> dict[str, float]:
    rows = [json.loads(line) for line in PACKAGED.read_text().splitlines()]
    block = "".join(json.dumps(row | {"prompt": row["prompt"] * 8}) + "\n" for row in rows)
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        file.writelines(block for _ in range(int(size / len(block)) + 1))
        file.flush()
        start = time.perf_counter()
        command = [sys.executable, "-m", "tuner", "workload", file.name, "--json"]
        process = subprocess.Popen(command, stdout=subprocess.PIPE)
        assert process.stdout
        requests = json.load(process.stdout)["requests"]
        peak = os.wait4(process.pid, 0)[2].ru_maxrss / 1024
    return {"requests": requests, "seconds": time.perf_counter() - start, "peak MiB": peak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gigabytes", type=float, default=1)
    options = parser.parse_args()
    print("request-steps per second", json.dumps(replay_rates(options.folder), indent=2))
    print("sampling", json.dumps(sampling_cost(options.gigabytes * 1e9), indent=2))


if __name__ == "__main__":
    main()
