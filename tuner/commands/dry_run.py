"""`tuner run --dry-run`: every check that needs no weights, and what the study will take."""

import shutil
from pathlib import Path

import psutil
from huggingface_hub import constants

from runtime.config import is_model, split_draft
from runtime.errors import UserError
from runtime.models.checkpoint import Checkpoint
from runtime.ports import bind
from runtime.units import round_size
from tuner.commands.run import check_study
from tuner.commands.testbeds import RunOptions, builtin_testbed
from tuner.spec import Load, Study, Workload
from tuner.workload.corpus import build_corpus
from tuner.workload.prompts import Sample
from tuner.workload.traces import read_trace
from tuner.workload.traffic import trace_notes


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
    lines += _outside(study, options) if study.engine.outside else _builtin(study, sample, options)
    print("\n".join([*lines, "The study is ready to run."]))


def _load_text(load: Load, workload: Workload) -> str:
    if load.kind != "trace":
        return str(load)
    trace = read_trace(load.value)
    sides = trace.input_tokens, trace.output_tokens
    read, written = (side.mean() * workload.length_scale for side in sides)
    lengths = f" of {read:.0f} tokens in and {written:.0f} out" * bool(read and written)
    return f"{load} (on average {trace.rate / workload.time_scale:.3g} requests/s{lengths})"


def _builtin(study: Study, sample: Sample, options: RunOptions) -> list[str]:
    import torch

    from runtime.execution.memory import CPU_MEMORY

    library = builtin_testbed(study).library
    for ranks in study.ranks:
        library.check_ranks(ranks)
    context = min(library.shape.context, study.max_context or library.shape.context)
    corpus = build_corpus(sample, study.workload, library.tokenizer, context, study.seed)
    notes = corpus.notes + trace_notes(study.workload, corpus.recorded, context)
    weights = sum(map(library.weight_bytes, library.checkpoints))
    if library.device.type == "cuda":
        free = sum(torch.cuda.mem_get_info(card)[0] for card in range(study.ranks[0]))
        pools = f"{round_size(study.memory)}" if study.memory else "what is left"
    else:
        free, pools = psutil.virtual_memory().available, round_size(study.memory or CPU_MEMORY)
    if weights > free and not options.ray:
        raise UserError(
            f"The models need {round_size(weights)} of memory and {round_size(free)} is free. "
            "Close other programs, or use fewer or smaller models."
        )
    return [
        _download(list(library.checkpoints.values())),
        f"Memory: at most {round_size(weights)} of weights, and {pools} for KV; "
        f"{round_size(free)} is free.",
        f"Time: at most {study.seconds / 60:.3g} minutes, after any download.",
        *notes,
    ]


def _outside(study: Study, options: RunOptions) -> list[str]:
    from tuner.outside.setup import base_file, require_program

    if not options.ray:
        require_program(study)
    base, names = base_file(study), [study.target, *filter(is_model, study.drafts)]
    models = [model for name in names if (model := split_draft(name)[1])]
    files = [Path(model) for model in models if model.lower().endswith(".gguf")]
    if missing := [str(file) for file in files if not (file.is_file() or options.ray)]:
        raise UserError(f"There is no file {missing[0]}. Check its spelling.")
    readable = [model for model in models if "gguf" not in model.lower()]
    return [
        _download([Checkpoint(model) for model in readable]),
        f"Memory: whatever {study.engine.name} takes with the file below, one launch at a time.",
        f"Time: at most {study.seconds / 60:.3g} minutes and {study.engine.launches} launches.",
        f"Every launch inherits:\n{base.hide(base.text)}",
    ]


def _download(checkpoints: list[Checkpoint]) -> str:
    if not (needed := sum(checkpoint.missing_bytes() for checkpoint in checkpoints)):
        return "Download: nothing."
    if needed > (free := shutil.disk_usage(constants.HF_HUB_CACHE).free):
        raise UserError(
            f"The models need {round_size(needed)} of disk and {round_size(free)} is free. Make "
            "room, or set HF_HOME to a larger disk."
        )
    return f"Download: {round_size(needed)}."
