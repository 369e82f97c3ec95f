"""A finished study on an outside engine: how well it predicted, and whether its export starts.

python -m experiments.benchmarks.engines STUDY_DIR [--smaller-k K ...]
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from experiments.benchmarks.servers import serving, stream_chats
from tuner.commands.export import export_study
from tuner.commands.watch import look_once
from tuner.outside.testbed import Testbed
from tuner.report.findings import Findings
from tuner.report.summary import finalist_label
from tuner.scoring import summarise
from tuner.watch.scrape import Source

FIGURES = ("throughput", "ttft_p95", "tpot_p95", "e2e_p95", "acceptance_length")


def errors(findings: Findings) -> dict[str, Any]:
    """Each measured figure, and how far off its prediction was."""
    return {
        f"{finalist_label(finalist)}, chunk {finalist.config['prefill_chunk']}, {load}": {
            name: f"{value:.3g}, {predicted[name] / value - 1:+.1%}"
            for name in FIGURES
            if (value := measured[name])
        }
        for finalist in findings.finalists
        for load, measured in finalist.measured_figures.items()
        for predicted in [finalist.predicted_figures[load]]
    }


def export_drafts(findings: Findings, scratch: Path) -> dict[str, Any]:
    """Starts the export as its header says to."""
    adapter = findings.base_file.adapter
    file = scratch / adapter.file_name
    export_study(findings.folder.path, adapter.name, file, unverified=False)
    command = [str(file) if "THIS_FILE" in word else word for word in adapter.start.split()]
    with serving(command, scratch / "log") as server:
        stream_chats(server.url, ["Explain what a hash table is."], 1, max_tokens=32)
        signals = look_once([Source(server.url, False, None)], None)
    return {"start_seconds": round(server.start_seconds), "watch": signals.conclusion}


def smaller_k(findings: Findings, k: int) -> dict[str, float]:
    """The acceptance length on the recorded prompts, as predicted from the largest k and run."""
    predictor, lead, base = findings.predictor, findings.lead, findings.base_file
    assert predictor and lead
    loaded = predictor.under(concurrency=8, requests=len(predictor.simulator.record.prompts))
    config, window = lead.replace(k=k), loaded.windows(loaded.study.workload.loads[0])[0]
    testbed = Testbed(predictor.study.engine)
    try:
        testbed.start(base, base.tuned(config, {}))
        runs = {"predicted": predictor.simulator.run(config, window)}
        runs["measured"] = testbed.measure(config, window)
    finally:
        testbed.close()
    return {kind: summarise([run], [])["acceptance_length"] for kind, run in runs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--smaller-k", type=int, nargs="*", default=[])
    options = parser.parse_args()
    findings = Findings.of(options.folder)
    print(json.dumps(errors(findings), indent=2), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        print("export:", export_drafts(findings, Path(scratch)), flush=True)
    for k in options.smaller_k:
        print(f"k = {k}:", smaller_k(findings, k), flush=True)


if __name__ == "__main__":
    main()
