"""`tuner run`."""

import shlex
import time
from contextlib import ExitStack
from pathlib import Path

from prometheus_client import start_http_server
from rich.console import Console

from runtime.ports import bind
from tuner.commands.dashboard import dashboard_process
from tuner.progress import Progress
from tuner.report.summary import summary
from tuner.result import Result
from tuner.spec import Study
from tuner.store import StudyFolder
from tuner.workload.prompts import sample_study
from tuner.workload.traces import read_trace

_INTERRUPTED = 130


def run_study(
    path: Path | None, out: Path, dashboard_port: int | None, metrics_port: int | None
) -> int:
    """Everything that can be refused quickly is, before any model loads."""
    started = time.time()
    study, folder, console = Study.load(path), StudyFolder(out), Console(stderr=True)
    sample = sample_study(study)
    for name in study.workload.trace:
        read_trace(name)
    if metrics_port:
        bind("127.0.0.1", metrics_port).close()
    with ExitStack() as outer:
        dashboard = None
        with ExitStack() as stack:
            stack.enter_context(folder.locked())
            folder.result()  # refuses a folder that a newer release wrote
            if dashboard_port:
                dashboard = outer.enter_context(dashboard_process(out, dashboard_port))
            progress = Progress(folder, study.target, study.objectives[0], console)

            from tuner.builtin.testbed import Testbed
            from tuner.study import StudyRun

            testbed = Testbed(study.base_config, study.drafts, max(study.search.prefill_chunk))
            download_start = time.time()
            testbed.fetch()
            started += time.time() - download_start  # the budget leaves downloads out
            stack.enter_context(progress.bars)
            progress.start("load", "Loading the models", 1)
            testbed.load()
            if metrics_port:
                registry = testbed.engine.metrics.registry
                stack.callback(start_http_server(metrics_port, "127.0.0.1", registry)[0].shutdown)
            run = StudyRun(study, sample, testbed, folder, progress, started)
            result = run.run()
        print(f"\n{summary(result)}\n\n{_next_step(result, folder)}", flush=True)
        if dashboard and console.is_terminal and not run.interrupted:
            console.print("The dashboard stays open; Ctrl-C closes it.")
            dashboard.wait()
    if any(finalist.equality.faults for finalist in result.finalists):
        return 1
    return _INTERRUPTED if run.interrupted else 0


def _next_step(result: Result, folder: StudyFolder) -> str:
    if result.verdict == "unconfirmed":
        return "Next: run the same command again; it goes on from here."
    if result.verdict == "infeasible":
        return f"Next, to try other limits: tuner dashboard {shlex.quote(str(folder.path))}"
    return f"Next: tuner serve {shlex.quote(str(folder.tuned))}"
