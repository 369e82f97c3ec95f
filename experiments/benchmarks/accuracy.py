"""This measures how right and how quick a study is, against a measured grid of configs.

    python -m experiments.benchmarks.accuracy --chat FILE --code FILE [--out DIR]

It saves after every measurement, and the same command resumes.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from itertools import product
from pathlib import Path
from statistics import mean, median
from typing import Any

import optuna

from experiments.benchmarks.servers import our_command, serving
from runtime import EngineConfig
from tuner.backends.builtin.worker import BuiltinWorker
from tuner.config.study import BUILT_IN_TARGET
from tuner.measure.scoring import summarise
from tuner.report.view import StudyView
from tuner.report.words import config_label
from tuner.search.optimizer import Search
from tuner.search.predictor import Predictor
from tuner.search.shortlist import Shortlist
from tuner.search.space import Space
from tuner.storage.files import yaml_text
from tuner.storage.folder import StudyFolder, fingerprint
from tuner.workload.prompts import sample_prompts
from tuner.workload.runs import Run
from tuner.workload.windows import Window

DRAFTS = ["ngram", *(BUILT_IN_TARGET.replace("1.7B", size) for size in ("135M", "360M"))]
GRID: dict[str, list] = {"draft": DRAFTS, "k": [1, 2, 3, 5], "prefill_chunk": [32, 512]}
LOADS: dict[str, dict] = {
    "light": {"concurrency": 1, "requests": 3},
    "heavy": {"concurrency": 8, "requests": 8},
}
MAX_TOKENS, SHORTEST_PROMPTS, RECORDED = 20, 16, 8
ROUNDS, RIVAL_TRIALS, REMEASURED, REPEATS = 3, 60, 2, 2


class Bench:
    def __init__(self, out: Path) -> None:
        self.out, self.folder = out, StudyFolder(out)
        self.worker = cache(self._load)

    def _load(self) -> BuiltinWorker:
        worker = BuiltinWorker(EngineConfig(target=BUILT_IN_TARGET), DRAFTS, 512)
        worker.load()
        return worker

    def study(self, name: str, prompts: Path, load: dict[str, int]) -> StudyView:
        """Run a whole study from an empty folder, on the file's shortest prompts."""
        texts = sorted(
            (item.content for item in sample_prompts(prompts, 0).items), key=lambda t: (len(t), t)
        )
        (self.out / f"{name}.json").write_text(json.dumps(texts[:SHORTEST_PROMPTS]))
        workload = {"prompts": f"{name}.json", "max_tokens": MAX_TOKENS, "record": RECORDED, **load}
        study = {"target": BUILT_IN_TARGET, "workload": workload, "search": {"rounds": ROUNDS}}
        (self.out / f"{name}.yaml").write_text(yaml_text(study))
        if not StudyView.of(self.out / name).result:
            command = [
                "tuner",
                "run",
                str(self.out / f"{name}.yaml"),
                "--out",
                str(self.out / name),
            ]
            subprocess.run([sys.executable, "-m", *command], check=True)
        return StudyView.of(self.out / name)

    def measure(self, config: EngineConfig, window: Window, repeat: int = 0) -> Run:
        name = f"runs/{fingerprint(config, window.jobs, window.concurrency, repeat)}.json"
        return self.folder.cached(name, Run, lambda: self.worker().measure(config, window))

    def restart_seconds(self, config: Path) -> float:
        def start() -> float:
            with serving(our_command(config), self.out / "restart.log") as server:
                return server.start_seconds

        return self.folder.cached("restart.json", float, start)


def figures(*runs: Run) -> dict[str, float]:
    return summarise(runs, [])


def rival_reaches(speeds: dict[tuple, float], trials: int, sampler: Callable[..., Any]) -> float:
    """Return the best that a search of the grid's measurements finds, averaged over seeds."""

    def objective(trial: optuna.Trial) -> float:
        return speeds[tuple(trial.suggest_categorical(*item) for item in GRID.items())]

    found = []
    for seed in range(100):
        study = optuna.create_study(direction="maximize", sampler=sampler(seed=seed))
        study.optimize(objective, n_trials=trials - 1)  # one trial goes on the baseline
        found.append(max([speeds["none",], *(t.value or 0 for t in study.trials)]))
    return mean(found) / max(speeds.values())


def scenario(bench: Bench, view: StudyView) -> dict[str, Any]:
    """The grid runs the first window of recorded prompts, so prediction errors are the model's
    and not the luck of a small sample of prompts."""
    result, predictor = view.result, view.predictor
    assert result and predictor
    window = predictor.windows(predictor.study.workload.loads[0])[0]
    configs = {
        point: predictor.base.replace(**dict(zip(GRID, point, strict=False)))
        for point in [("none",), *product(*GRID.values())]
    }
    runs = {point: bench.measure(config, window) for point, config in configs.items()}
    calibrating = [EngineConfig.parse(finalist.config) for finalist in result.finalists]
    pairs = [
        (predictor.simulator.run(config, window), runs[point])
        for point, config in configs.items()
        if config not in calibrating
    ]
    ratios = {
        name: [figures(replayed)[name] / figures(real)[name] for replayed, real in pairs]
        for name in ("throughput", "e2e_p95")
    }
    errors = {name: [abs(ratio - 1) for ratio in values] for name, values in ratios.items()}
    # A shared machine's speed drifts between a study and its grid. This takes the common part out.
    relative = {
        n: median(abs(r / median(values) - 1) for r in values) for n, values in ratios.items()
    }

    speeds = {point: figures(run)["throughput"] for point, run in runs.items()}
    leaders = [configs[point] for point in sorted(speeds, key=speeds.__getitem__)[-REMEASURED:]]
    contest = [EngineConfig.parse(result.best), *leaders]
    again = [
        [bench.measure(config, window, repeat + 1) for config in contest]
        for repeat in range(REPEATS)
    ]
    winner, *best = (figures(*each)["throughput"] for each in zip(*again, strict=True))

    restart = bench.restart_seconds(view.folder.tuned)
    trial_seconds = restart + ROUNDS * mean(run.seconds for run in runs.values())
    affordable = max(round(result.seconds / trial_seconds), 1)
    return {
        "verdict": result.verdict,
        "winner": config_label(result.best),
        "speedup": result.speedup.model_dump(),
        "configs measured, and not calibrating": [len(runs), len(pairs)],
        "median error": {name: median(values) for name, values in errors.items()},
        "median error, less the common factor": relative,
        "configs whose every counter replay matched": sum(
            a.counters == b.counters for a, b in pairs
        ),
        "worst error": {name: max(values) for name, values in errors.items()},
        "each draft's best over no speculation": {
            draft: max(v for point, v in speeds.items() if point[0] == draft) / speeds["none",]
            for draft in DRAFTS
        },
        "winner over the grid's remeasured best": winner / max(best),
        "seconds: study, restart, restart-per-trial search": [
            result.seconds,
            restart,
            RIVAL_TRIALS * trial_seconds,
        ],
        "times sooner": RIVAL_TRIALS * trial_seconds / result.seconds,
        "trials that a rival gets in our time": affordable,
        "share of the grid's best that TPE reaches": rival_reaches(
            speeds, affordable, optuna.samplers.TPESampler
        ),
        "and random search": rival_reaches(speeds, affordable, optuna.samplers.RandomSampler),
    }


def tuned_by_replay(predictor: Predictor, plain: bool) -> EngineConfig:
    batch = max(load.value for load in predictor.study.workload.loads)
    space = Space(predictor.study, predictor.base, batch, sampled=False)
    with tempfile.TemporaryDirectory() as scratch:
        search = Search(StudyFolder(Path(scratch)), "case", space, predictor)
        search.run(150)
    finalists = Shortlist(space, predictor).finalists(list(search.tried.values()), 1)
    return space.config(finalists[0 if plain else 1])


def knob_case(
    bench: Bench, predictor: Predictor, tuned: EngineConfig, knob: str, names: list[str]
) -> dict:
    """Measure the tuned config in turns with the same config with `knob` at its default."""
    default = tuned.replace(**{knob: EngineConfig.model_fields[knob].default})
    report: dict[str, Any] = {"config": tuned.as_dict(), "slo": predictor.study.slo}
    for load in predictor.study.workload.loads:
        window = predictor.windows(load)[0]
        runs = [
            [bench.measure(c, window, repeat) for c in (tuned, default)]
            for repeat in range(REPEATS)
        ]
        for config, each in zip((tuned, default), zip(*runs, strict=True), strict=True):
            report[f"{knob} {getattr(config, knob)}, {load}"] = {
                name: figures(*each)[name] for name in names
            }
    return report


def split_case(bench: Bench, predictor: Predictor) -> dict:
    """Measure in tight memory, where a light load wants the draft and a heavy one KV."""
    loaded = predictor.with_load(concurrency=[1, 6], requests=6)
    base = predictor.base.replace(draft=DRAFTS[1], k={1: 5, 2: 2, 3: 0}, verify_chunk=16)
    fixed = predictor.simulator.capacity(base)

    def at(kv_mebibytes: int) -> tuple[float, EngineConfig]:
        even = base.replace(
            memory=fixed.draft_weight_bytes + fixed.workspace_bytes + kv_mebibytes * 2**20
        )
        shares = (
            even.replace(draft_kv_share=share) for share in predictor.study.search.draft_kv_share
        )
        best = max(shares, key=lambda config: loaded.predict(config).merit("throughput"))
        return loaded.predict(best).merit("throughput") / loaded.predict(even).merit(
            "throughput"
        ), best

    _, tuned = max(map(at, range(40, 100, 2)), key=lambda pair: pair[0])
    return knob_case(bench, loaded, tuned, "draft_kv_share", ["throughput", "preemptions", "batch"])


def chunk_case(bench: Bench, predictor: Predictor) -> dict:
    """Send eight prompts at once. In one chunk, each of them waits for all the others."""
    (untuned,) = predictor.predict(predictor.base).loads.values()
    strict = predictor.with_load(
        slo={"ttft_p50": round(0.8 * untuned["ttft_p50"], 1)}, **LOADS["heavy"]
    )
    return knob_case(
        bench,
        strict,
        tuned_by_replay(strict, plain=True),
        "prefill_chunk",
        ["ttft_p50", "throughput"],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chat", type=Path, required=True)
    parser.add_argument("--code", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("benchmark-results/accuracy"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    bench, report = Bench(options.out), {}

    def note(name: str, value: dict) -> None:
        report[name] = value
        (options.out / "report.json").write_text(json.dumps(report, indent=2))
        print(name, json.dumps(value, indent=2), flush=True)

    for kind, load in product(("chat", "code"), LOADS):
        view = bench.study(f"{kind}-{load}", getattr(options, kind), LOADS[load])
        note(f"{kind}, {load}", scenario(bench, view))
    heavy = StudyView.of(options.out / "chat-heavy").predictor
    assert heavy
    note("the best split is not even", split_case(bench, heavy))
    note("prefill_chunk decides an SLO", chunk_case(bench, heavy))


if __name__ == "__main__":
    main()
