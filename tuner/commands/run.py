"""`tuner run` opens the workers, runs a study and prints its summary."""

import shlex
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from prometheus_client import CollectorRegistry, start_http_server
from rich.console import Console

from tuner.backends.ray.cluster import ray_workers
from tuner.backends.registry import backend_for
from tuner.commands.dashboard import dashboard_process
from tuner.commands.options import RunOptions, check_study
from tuner.config.study import Study
from tuner.measure.workers import WorkerPool
from tuner.report.summary import summary
from tuner.storage.folder import StudyFolder
from tuner.storage.result import Result
from tuner.study.pipeline import run_pipeline
from tuner.study.progress import Progress
from tuner.study.setup import set_up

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
            progress = stack.enter_context(
                Progress(folder, study.target, study.objectives[0], console)
            )
            progress.status.source = str(path.resolve()) if path else None
            workers, idle_seconds = _open_workers(study, options, progress, stack)
            setup = set_up(study, sample, workers, folder, progress, started + idle_seconds)
            result, published = run_pipeline(setup)
        kept = "" if published else f"{_KEPT}\n"
        print(f"\n{summary(result)}\n\n{kept}{_next_step(result, study, folder)}", flush=True)
        interrupted = result.stopped_by == "interrupt"
        if dashboard and console.is_terminal and not interrupted:
            console.print("The dashboard stays open; Ctrl-C closes it.")
            dashboard.wait()
    if any(finalist.equality.faults for finalist in result.finalists):
        return 1
    return _INTERRUPTED if interrupted else 0


def _open_workers(
    study: Study, options: RunOptions, progress: Progress, stack: ExitStack
) -> tuple[WorkerPool, float]:
    """Return workers that last as long as `stack`, and the seconds that the budget leaves out.

    Those are the seconds of downloading, or on a cluster of the workers' whole start.
    """
    backend, started = backend_for(study), time.time()
    if options.ray:
        progress.start("load", "Starting the workers", 1)
        make = partial(backend.remote_worker, study.replace(storage=None))
        tick = partial(progress.advance, 0)
        cluster = ray_workers(options.ray, study.cluster, study.ranks[-1], make, tick)
        return stack.enter_context(cluster), time.time() - started
    worker, download_seconds = backend.local_worker(study, progress)
    stack.callback(worker.close)
    if options.metrics_port:
        registry = CollectorRegistry()
        registry.register(worker)
        stack.callback(start_http_server(options.metrics_port, "127.0.0.1", registry)[0].shutdown)
    return WorkerPool(worker), download_seconds


def _next_step(result: Result, study: Study, folder: StudyFolder) -> str:
    place = shlex.quote(str(folder.path))
    if result.verdict == "unconfirmed":
        if result.stopped_by == "rounds" and study.search.rounds:
            return "Next: raise `search.rounds` and run the same command; it goes on from here."
        return "Next: run the same command again; it goes on from here."
    if result.verdict == "infeasible":
        return f"Next, to try other limits: tuner dashboard {place}"
    if study.engine.traits.has_config_file:
        return f"Next: tuner export {place} --to {result.engine}"
    return f"Next: tuner serve {shlex.quote(str(folder.tuned))}"
