"""This times the confirm phase on two one-core Ray workers, against one.

python -m experiments.benchmarks.workers [--repeats N]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tuner.storage.files import yaml_text
from tuner.storage.folder import StudyFolder

# Pinned, so that every run measures the same configs on the same requests. No percentile this high
# can be proven, so none stops early.
STUDY = {
    "target": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "workload": {"max_tokens": 32, "record": 4, "requests": 2},
    "search": {"draft": "HuggingFaceTB/SmolLM2-135M-Instruct", "k": 3, "rounds": 12}
    | {"prefill_chunk": 512, "verify_chunk": 256, "draft_kv_share": "even"},
    "slo": {"e2e_p99.9": "1h"},
    "budget": "1h",
}


def confirm_seconds(workers: int) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        path, folder = Path(scratch, "study.yaml"), StudyFolder(Path(scratch, "out"))
        path.write_text(yaml_text(STUDY | {"cluster": {"cores": 1, "workers": workers}}))
        command = [sys.executable, "-m", "tuner", "run", path, "--out", folder.path]
        first_seen: dict[str, float] = {}
        with subprocess.Popen([*map(str, command), "--ray", "local"], stdout=sys.stderr) as driver:
            while driver.poll() is None:
                if status := folder.status():
                    first_seen.setdefault(status.phase, time.perf_counter())
                time.sleep(0.1)
    return first_seen["done"] - first_seen["confirm"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=2)
    for _ in range(parser.parse_args().repeats):
        one, two = confirm_seconds(1), confirm_seconds(2)
        print(f"One worker {one:.1f} s, two {two:.1f} s: {one / two:.2f}x", flush=True)


if __name__ == "__main__":
    main()
