"""`tuner run`."""

import shlex
import time
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from runtime.errors import UserError
from runtime.ports import bind
from tuner.commands.dashboard import dashboard_process
from tuner.commands.testbeds import RunOptions, open_workers
from tuner.database import require_server, server_url
from tuner.progress import Progress
from tuner.report.summary import summary
from tuner.result import Result
from tuner.spec import Study
from tuner.store import StudyFolder
from tuner.workload.prompts import Sample, sample_study
from tuner.workload.traces import read_trace

if TYPE_CHECKING:
    from tuner.study.run import StudyRun

_INTERRUPTED = 130
_KEPT = (
    "This run shows less than the one before it, so result.json and tuned.yaml stay as they were."
)


def run_study(path: Path | None, out: Path, options: RunOptions) -> int:
    started = time.time()
    study = Study.load(path, options.engine)
    folder, console = StudyFolder(out), Console(stderr=True)
    sample = check_study(study, options)
    with ExitStack() as outer:
        dashboard = None
        with ExitStack() as stack:
            stack.enter_context(folder.locked())
            folder.result()  # refuses a folder that a newer release wrote
            if options.dashboard_port:
                dashboard = outer.enter_context(dashboard_process(out, options.dashboard_port))
            progress = Progress(folder, study.target, study.objectives[0], console)
            progress.status.source = str(path.resolve()) if path else None
            workers, idle_seconds = open_workers(study, options, progress, stack)
            run = _run_type(study)(study, sample, workers, folder, progress, started + idle_seconds)
            result = run.run()
        kept = "" if run.published else f"{_KEPT}\n"
        print(f"\n{summary(result)}\n\n{kept}{_next_step(result, study, folder)}", flush=True)
        interrupted = result.stopped_by == "interrupt"
        if dashboard and console.is_terminal and not interrupted:
            console.print("The dashboard stays open; Ctrl-C closes it.")
            dashboard.wait()
    if any(finalist.equality.faults for finalist in result.finalists):
        return 1
    return _INTERRUPTED if interrupted else 0


def check_study(study: Study, options: RunOptions) -> Sample:
    """Refuse what can be refused quickly, before any model loads."""
    sample = sample_study(study)
    for name in study.workload.trace:
        read_trace(name)
    if options.metrics_port:
        if study.engine.outside or options.ray:
            raise UserError("--metrics-port is for the built-in engine without --ray.")
        bind("127.0.0.1", options.metrics_port).close()
    if study.engine.devices and options.ray:
        raise UserError("Ray assigns the devices; use `cluster.gpus`, not `engine.devices`.")
    if study.storage:
        require_server(server_url(study.storage.get_secret_value()))
    return sample


def _run_type(study: Study) -> "type[StudyRun]":
    if study.engine.outside:
        from tuner.outside.study import OutsideRun

        return OutsideRun
    from tuner.builtin.study import BuiltinRun

    return BuiltinRun


def _next_step(result: Result, study: Study, folder: StudyFolder) -> str:
    place = shlex.quote(str(folder.path))
    if result.verdict == "unconfirmed":
        if result.stopped_by == "rounds" and study.search.rounds:
            return "Next: raise `search.rounds` and run the same command; it goes on from here."
        return "Next: run the same command again; it goes on from here."
    if result.verdict == "infeasible":
        return f"Next, to try other limits: tuner dashboard {place}"
    if result.engine != "builtin":
        return f"Next: tuner export {place} --to {result.engine}"
    return f"Next: tuner serve {shlex.quote(str(folder.tuned))}"
