"""The workers that `tuner run` asks for: in this process, or on a Ray cluster."""

import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from prometheus_client import CollectorRegistry, start_http_server

from tuner.cluster.session import ray_workers
from tuner.progress import Progress
from tuner.spec import Study
from tuner.workers import Workers

if TYPE_CHECKING:
    from tuner.builtin.testbed import Testbed


@dataclass(frozen=True)
class RunOptions:
    engine: str | None = None  # in place of the study's
    ray: str | None = None
    dashboard_port: int | None = None
    metrics_port: int | None = None


def open_workers(
    study: Study, options: RunOptions, progress: Progress, stack: ExitStack
) -> tuple[Workers, float]:
    """They last as long as `stack`. Also the seconds of downloading, which the budget leaves out;
    on a cluster that is all of its start."""
    started, tick = time.time(), partial(progress.advance, 0)
    if options.ray:
        stack.enter_context(progress.bars)
        progress.start("load", "Starting the workers", 1)
        make = partial(_ready_testbed, study.replace(storage=None))
        cluster = ray_workers(options.ray, study.cluster, study.ranks[-1], make, tick)
        return stack.enter_context(cluster), time.time() - started
    if study.engine.outside:
        testbed = _ready_testbed(study)
        testbed.tick, download_seconds = tick, 0.0
        stack.enter_context(progress.bars)
    else:
        testbed = builtin_testbed(study)
        started = time.time()
        testbed.fetch()
        download_seconds = time.time() - started
        stack.enter_context(progress.bars)
        progress.start("load", "Loading the models", 1)
        testbed.load().on_step = progress.observe
    stack.callback(testbed.close)
    if options.metrics_port:
        registry = CollectorRegistry()
        registry.register(testbed)
        stack.callback(start_http_server(options.metrics_port, "127.0.0.1", registry)[0].shutdown)
    return Workers(testbed), download_seconds


def builtin_testbed(study: Study) -> "Testbed":
    from tuner.builtin.testbed import Testbed

    return Testbed(study.base_config, study.drafts, max(study.search.prefill_chunk))


def _ready_testbed(study: Study) -> Any:
    if not study.engine.outside:
        return builtin_testbed(study).load()
    from tuner.outside.setup import require_program
    from tuner.outside.testbed import Testbed

    require_program(study)
    return Testbed(study.engine)
