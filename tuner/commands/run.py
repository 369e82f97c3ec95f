"""`tuner run`."""

import shlex
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from prometheus_client import start_http_server
from rich.console import Console

from runtime.errors import UserError
from runtime.ports import bind
from tuner.commands.dashboard import dashboard_process
from tuner.progress import Progress
from tuner.report.summary import summary
from tuner.result import Result
from tuner.spec import Study
from tuner.store import StudyFolder
from tuner.workers import Workers
from tuner.workload.prompts import sample_study
from tuner.workload.traces import read_trace

_INTERRUPTED = 130


@dataclass(frozen=True)
class RunOptions:
    engine: str | None = None  # in place of the study's
    dashboard_port: int | None = None
    metrics_port: int | None = None


def run_study(path: Path | None, out: Path, options: RunOptions) -> int:
    """Everything that can be refused quickly is, before any model loads."""
    started = time.time()
    study, folder, console = (
        Study.load(path, options.engine),
        StudyFolder(out),
        Console(stderr=True),
    )
    sample = sample_study(study)
    for name in study.workload.trace:
        read_trace(name)
    if options.metrics_port:
        if study.engine.outside:
            raise UserError("--metrics-port is for the built-in engine; leave it out.")
        bind("127.0.0.1", options.metrics_port).close()
    with ExitStack() as outer:
        dashboard = None
        with ExitStack() as stack:
            stack.enter_context(folder.locked())
            folder.result()  # refuses a folder that a newer release wrote
            if options.dashboard_port:
                dashboard = outer.enter_context(dashboard_process(out, options.dashboard_port))
            progress = Progress(folder, study.target, study.objectives[0], console)
            progress.status.source = str(path.resolve()) if path else None
            if study.engine.outside:
                from tuner.outside.study import OutsideRun as Run

                workers = _outside_worker(study, progress, stack)
            else:
                from tuner.builtin.study import BuiltinRun as Run  # type: ignore[assignment]

                workers, download_seconds = _builtin_worker(study, options, progress, stack)
                started += download_seconds  # the budget leaves them out
            run = Run(study, sample, workers, folder, progress, started)
            result = run.run()
        print(f"\n{summary(result)}\n\n{_next_step(result, folder)}", flush=True)
        if dashboard and console.is_terminal and not run.interrupted:
            console.print("The dashboard stays open; Ctrl-C closes it.")
            dashboard.wait()
    if any(finalist.equality.faults for finalist in result.finalists):
        return 1
    return _INTERRUPTED if run.interrupted else 0


def _builtin_worker(
    study: Study, options: RunOptions, progress: Progress, stack: ExitStack
) -> tuple[Workers, float]:
    from tuner.builtin.testbed import Testbed

    testbed = Testbed(study.base_config, study.drafts, max(study.search.prefill_chunk))
    download_start = time.time()
    testbed.fetch()
    download_seconds = time.time() - download_start
    stack.enter_context(progress.bars)
    progress.start("load", "Loading the models", 1)
    testbed.load()
    testbed.on_step = progress.observe
    if options.metrics_port:
        registry = testbed.engine.metrics.registry
        stack.callback(start_http_server(options.metrics_port, "127.0.0.1", registry)[0].shutdown)
    return Workers(testbed), download_seconds


def _outside_worker(study: Study, progress: Progress, stack: ExitStack) -> Workers:
    from tuner.outside.setup import require_program
    from tuner.outside.testbed import Testbed

    require_program(study)
    testbed = Testbed(study.engine)
    testbed.tick = lambda: progress.advance(0)
    stack.enter_context(progress.bars)
    stack.callback(testbed.close)
    return Workers(testbed)


def _next_step(result: Result, folder: StudyFolder) -> str:
    place = shlex.quote(str(folder.path))
    if result.verdict == "unconfirmed":
        return "Next: run the same command again; it goes on from here."
    if result.verdict == "infeasible":
        return f"Next, to try other limits: tuner dashboard {place}"
    if result.engine != "builtin":
        return f"Next: tuner export {place} --to {result.engine}"
    return f"Next: tuner serve {shlex.quote(str(folder.tuned))}"
