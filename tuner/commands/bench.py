"""`tuner bench` measures one config on a study's workload."""

import json
from pathlib import Path

from runtime.config import EngineConfig
from tuner.config.study import Study
from tuner.measure.scoring import score
from tuner.measure.slo import outcomes
from tuner.workload.corpus import build_corpus
from tuner.workload.prompts import sample_study
from tuner.workload.windows import make_window, trace_notes

_FEWEST_REQUESTS = 8
_OPEN_LOOP_REQUESTS = 24


def bench_config(config_path: Path, study_path: Path, as_json: bool) -> None:
    config, study = EngineConfig.load(config_path), Study.load(study_path)
    sample, workload = sample_study(study), study.workload

    from tuner.backends.builtin.worker import BuiltinWorker

    worker = BuiltinWorker(config, [config.draft], config.prefill_chunk).load()
    context = worker.context(config.verify_chunk)
    corpus = build_corpus(sample, workload, worker.tokenizer, context, study.seed)
    notes = corpus.notes + trace_notes(workload, corpus.unseen, context)
    runs = []
    for load in workload.loads:
        closed = load.kind == "concurrency"
        usual = max(_FEWEST_REQUESTS, 2 * load.value) if closed else _OPEN_LOOP_REQUESTS
        size = workload.requests or usual
        window = make_window(load, workload, corpus.unseen, context, size, 0, study.seed + 1)
        runs.append([worker.measure(worker.base, window)])
    measured = score(study, runs)
    found = outcomes(study, [[each] for each in runs])
    unmet = [name for name, outcome in found.items() if outcome == "missed"]
    unproven = [name for name, outcome in found.items() if outcome == "unknown"]
    if as_json:
        report = {"kind": "measured", **measured.values, "loads": measured.loads, "unmet": unmet}
        report |= {"unproven": unproven, "config": worker.base.as_dict()}
        print(json.dumps(report | {"hardware": worker.hardware, "notes": notes}, indent=2))
        return
    for name, figures in measured.loads.items():
        print(f"Measured at {name}, on {worker.hardware} (times in seconds):")
        print("\n".join(f"  {key:<18} {value:.4g}" for key, value in figures.items()))
    notes += [f"Misses {name}." for name in unmet]
    notes += [
        f"Whether it meets {name} is not known; raise `workload.requests`." for name in unproven
    ]
    for note in notes:
        print(note)
