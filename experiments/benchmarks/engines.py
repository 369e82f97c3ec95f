"""This checks a finished study on an external engine: its predictions, and its export.

python -m experiments.benchmarks.engines STUDY_DIR [--smaller-k K ...]
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from experiments.benchmarks.servers import serving, stream_chats
from tuner.backends.external.worker import ExternalWorker
from tuner.commands.export import export_study
from tuner.engines.files import read_base_file
from tuner.engines.metrics import MetricsSource
from tuner.measure.scoring import summarise
from tuner.report.view import StudyView
from tuner.report.words import finalist_label
from tuner.watch.polling import scrape_once

FIGURES = ("throughput", "ttft_p95", "tpot_p95", "e2e_p95", "acceptance_length")


def errors(view: StudyView) -> dict[str, Any]:
    """Return each measured figure, and how far off its prediction was."""
    return {
        f"{finalist_label(finalist)}, chunk {finalist.config['prefill_chunk']}, {load}": {
            name: f"{value:.3g}, {predicted[name] / value - 1:+.1%}"
            for name in FIGURES
            if (value := measured[name])
        }
        for finalist in view.finalists
        for load, measured in finalist.measured_figures.items()
        for predicted in [finalist.predicted_figures[load]]
    }


def export_drafts(view: StudyView, scratch: Path) -> dict[str, Any]:
    """Start the export as its header says to."""
    adapter = read_base_file(view).adapter
    file = scratch / adapter.file_name
    export_study(view.folder.path, adapter.name, file, unverified=False)
    command = [str(file) if "THIS_FILE" in word else word for word in adapter.start.split()]
    with serving(command, scratch / "log") as server:
        stream_chats(server.url, ["Explain what a hash table is."], 1, max_tokens=32)
        signals = scrape_once([MetricsSource(server.url, False, None)], None)
    return {"start_seconds": round(server.start_seconds), "watch": signals.conclusion}


def smaller_k(view: StudyView, k: int) -> dict[str, float]:
    """Compare the acceptance length that the largest k predicts with a run at a smaller k."""
    predictor, lead, base = view.predictor, view.lead, read_base_file(view)
    assert predictor and lead
    loaded = predictor.with_load(concurrency=8, requests=len(predictor.simulator.record.prompts))
    config, window = lead.replace(k=k), loaded.windows(loaded.study.workload.loads[0])[0]
    worker = ExternalWorker(predictor.study.engine)
    try:
        worker.start(base, base.tuned(config, {}))
        runs = {"predicted": predictor.simulator.run(config, window)}
        runs["measured"] = worker.measure(config, window)
    finally:
        worker.close()
    return {kind: summarise([run], [])["acceptance_length"] for kind, run in runs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--smaller-k", type=int, nargs="*", default=[])
    options = parser.parse_args()
    view = StudyView.of(options.folder)
    print(json.dumps(errors(view), indent=2), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        print("export:", export_drafts(view, Path(scratch)), flush=True)
    for k in options.smaller_k:
        print(f"k = {k}:", smaller_k(view, k), flush=True)


if __name__ == "__main__":
    main()
