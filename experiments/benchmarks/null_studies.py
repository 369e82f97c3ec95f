"""This runs studies on toy models, whose "speculative" finalists all in fact run as the baseline.

python -m experiments.benchmarks.null_studies [--studies N] [--budget TIME]

In every second study, another process takes a core at random times.
"""

import argparse
import io
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

from experiments.toy_models import first_layer, save, toy_model
from runtime.config import EngineConfig
from tuner.backends.builtin.worker import BuiltinWorker
from tuner.backends.processes import child_process
from tuner.commands.options import RunOptions
from tuner.commands.run import run_study
from tuner.report.words import speedup_text
from tuner.storage.files import yaml_text
from tuner.storage.folder import StudyFolder
from tuner.storage.result import Result
from tuner.workload.runs import Run
from tuner.workload.windows import Window

_NEIGHBOUR = """
import random, sys, time
random.seed(sys.argv[1])
while True:
    time.sleep(random.expovariate(1 / 3))
    end = time.monotonic() + random.expovariate(1 / 1.5)
    while time.monotonic() < end:
        pass
"""


def null_study(study: dict, folder: Path, disturbed: bool) -> Result:
    measure = BuiltinWorker.measure

    def as_baseline(worker: BuiltinWorker, config: EngineConfig, window: Window) -> Run:
        return measure(worker, worker.base, window)

    file = folder.with_suffix(".yaml")
    file.write_text(yaml_text(study))
    with ExitStack() as stack:
        if disturbed:
            stack.enter_context(child_process([sys.executable, "-c", _NEIGHBOUR, folder.name]))
        stack.enter_context(patch.object(BuiltinWorker, "measure", as_baseline))
        stack.enter_context(redirect_stdout(io.StringIO()))
        stack.enter_context(redirect_stderr(io.StringIO()))
        run_study(file, folder, RunOptions())
    result = StudyFolder(folder).result()
    assert result
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=20)
    parser.add_argument("--budget", default="40s")
    options, verdicts = parser.parse_args(), Counter[str]()
    with tempfile.TemporaryDirectory() as scratch:
        model = toy_model()
        target = save(model, Path(scratch, "target"))
        search = {
            "draft": ["ngram", save(first_layer(model), Path(scratch, "draft"))],
            "trials": 40,
        }
        for seed in range(options.studies):
            study = {"target": target, "memory": "16MiB", "search": search, "seed": seed}
            study["budget"] = options.budget
            result = null_study(study, Path(scratch, str(seed)), disturbed=seed % 2 == 1)
            verdicts[result.verdict] += 1
            rounds = max((finalist.rounds for finalist in result.finalists), default=0)
            dropped = [note for note in result.notes if note.startswith(("Dropped", "Left out"))]
            speedup = speedup_text(result.speedup)
            print(seed, result.verdict, speedup, f"{rounds} rounds", *dropped, sep="; ", flush=True)
    print(dict(verdicts))


if __name__ == "__main__":
    main()
