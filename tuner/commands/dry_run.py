"""`tuner run --dry-run` makes every check that needs no weights, and estimates the study."""

from pathlib import Path

from runtime.ports import bind
from tuner.backends.registry import backend_for
from tuner.commands.options import RunOptions, check_study
from tuner.config.study import Load, Study, Workload
from tuner.workload.traces import read_trace


def dry_run(path: Path | None, options: RunOptions) -> None:
    study = Study.load(path, options.engine)
    sample = check_study(study, options)
    if options.dashboard_port:
        bind("127.0.0.1", options.dashboard_port).close()
    loads = ", ".join(_load_text(load, study.workload) for load in study.workload.loads)
    lines = [
        f"Workload: {sample.requests:,} prompts; {loads}.",
        f"Drafts: {', '.join(study.drafts)}.",
    ]
    lines += backend_for(study).dry_run(study, sample, remote=bool(options.ray))
    print("\n".join([*lines, "The study is ready to run."]))


def _load_text(load: Load, workload: Workload) -> str:
    if load.kind != "trace":
        return str(load)
    trace = read_trace(load.value)
    sides = trace.input_tokens, trace.output_tokens
    read, written = (side.mean() * workload.length_scale for side in sides)
    lengths = f" of {read:.0f} tokens in and {written:.0f} out" if read and written else ""
    return f"{load} (on average {trace.rate / workload.time_scale:.3g} requests/s{lengths})"
