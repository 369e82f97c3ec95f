"""A made-up machine and record, for decisions whose right answer can be worked out by hand."""

import numpy as np

from runtime import SamplingParams
from runtime.budget import Footprint
from tuner.config.study import Load, Study
from tuner.replay.costs import CostModel
from tuner.replay.record import Answer, Guesses, Record
from tuner.replay.simulator import Simulator
from tuner.report.view import StudyView
from tuner.search.optimizer import Search
from tuner.search.predictor import Predictor
from tuner.search.space import Space
from tuner.storage.folder import StudyFolder
from tuner.storage.result import FinalistResult, Interval, Result
from tuner.workload.corpus import Prompt
from tuner.workload.windows import make_window

# The target takes 100 ms for up to 8 rows, and 10 ms for each further one. The draft takes 5 ms.
COSTS = CostModel(
    {
        "target": ([1, 8, 16], [0.1, 0, 0.01]),
        "head": ([1], [0.002]),
        "model d": ([1, 8, 16], [0.005, 0, 0.0005]),
        "head d": ([1], [0.0002]),
        "step": ([1], [0.0001]),
    },
    {"keys": 1e-6},
    padded=False,
)
FOOTPRINTS = {"t": Footprint(10**9, 2**20, 1000, 4096), "d": Footprint(10**7, 2**18, 1000, 4096)}


def world(match=0.8, prompt_tokens=20, **study):
    rng = np.random.default_rng(0)
    params = SamplingParams(max_tokens=48, temperature=0)
    prompts = [
        Prompt(rng.integers(1000, size=prompt_tokens).tolist(), params, "all", 0) for _ in range(12)
    ]
    answers = [Answer(rng.integers(1000, size=48).tolist(), 48, False) for _ in prompts]
    hits = [(rng.random(48) < match).tolist() for _ in prompts]
    record = Record(prompts, answers, {"d": [Guesses(each, []) for each in hits]})
    study["search"] = {
        "draft": ["none", "d"],
        "k": [*range(1, 9)],
        "tree_depth": 0,
        "copy_from": 0,
        **study.get("search", {}),
    }
    spec = Study.parse({"target": "t", "memory": "1GiB", **study})
    return Predictor(spec, spec.base_config, 4096, Simulator(record, COSTS, FOOTPRINTS, False))


def finished_study(path, predictor, best, trials=30):
    """A study folder whose winner is `best`, with replay's figures standing as measured ones."""
    folder = StudyFolder(path)
    search = Search(
        folder, "s", Space(predictor.study, predictor.base, 1, sampled=False), predictor
    )
    search.run(trials)
    score = predictor.predict(best)
    value, figures = score.values["throughput"], score.loads
    winner = FinalistResult(
        config=best.as_dict(),
        predicted=value,
        measured=value,
        predicted_figures=figures,
        measured_figures=figures,
    )
    info = {
        "hardware": "made up",
        "versions": {},
        "revisions": {"t": "aaa", "d": "bbb"},
        "seeds": {},
    }
    verdict = "no_speculation" if best.draft == "none" else "speculate"
    outcome = {
        "verdict": verdict,
        "best": best.as_dict(),
        "speedup": Interval(value=2),
        "finalists": [winner],
    }
    folder.write("studies/s/replay.json", Predictor, predictor)
    folder.publish(Result(study="s", objective="throughput", seconds=1, **outcome, **info), "")
    return StudyView.of(path)


def real_and_replayed(worker, recorded, concurrency, size=14, **knobs):
    """The counters of the engine and of replay. Some prompts are used twice."""
    config = worker.base.replace(**knobs)
    window = make_window(
        Load("concurrency", concurrency), recorded.workload, recorded.prompts, 1024, size, 0, 0
    )
    return worker.measure(config, window).counters, recorded.simulator.run(config, window).counters
