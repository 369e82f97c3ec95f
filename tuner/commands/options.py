"""`tuner run` and its dry run take the same options, and make the same first checks."""

from dataclasses import dataclass

from runtime.errors import UserError
from runtime.ports import bind
from tuner.backends.registry import backend_for
from tuner.config.study import Study
from tuner.storage.database import require_server, server_url
from tuner.workload.prompts import Sample, sample_study
from tuner.workload.traces import read_trace


@dataclass(frozen=True)
class RunOptions:
    engine: str | None = None  # in place of the study's
    ray: str | None = None
    dashboard_port: int | None = None
    metrics_port: int | None = None


def check_study(study: Study, options: RunOptions) -> Sample:
    """Refuse what can be refused quickly, before any model loads."""
    sample = sample_study(study)
    for name in study.workload.trace:
        read_trace(name)
    if options.metrics_port:
        if options.ray or not backend_for(study).exports_metrics:
            raise UserError("--metrics-port is for the built-in engine without --ray.")
        bind("127.0.0.1", options.metrics_port).close()
    if study.engine.devices and options.ray:
        raise UserError("Ray assigns the devices; use `cluster.gpus`, not `engine.devices`.")
    if study.storage:
        require_server(server_url(study.storage.get_secret_value()))
    return sample
