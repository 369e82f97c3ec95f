"""These checks of a study on the built-in engine read no weights."""

import psutil
import torch

from runtime.errors import UserError
from runtime.execution.memory import CPU_MEMORY
from runtime.units import round_size
from tuner.backends.builtin.worker import BuiltinWorker
from tuner.backends.downloads import download_line
from tuner.config.study import Study
from tuner.workload.corpus import build_corpus
from tuner.workload.prompts import Sample
from tuner.workload.windows import trace_notes


def check_builtin(study: Study, sample: Sample, remote: bool) -> list[str]:
    library = BuiltinWorker.for_study(study).library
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
    if weights > free and not remote:
        raise UserError(
            f"The models need {round_size(weights)} of memory and {round_size(free)} is free. "
            "Close other programs, or use fewer or smaller models."
        )
    return [
        download_line(list(library.checkpoints.values())),
        f"Memory: at most {round_size(weights)} of weights, and {pools} for KV; "
        f"{round_size(free)} is free.",
        f"Time: at most {study.seconds / 60:.3g} minutes, after any download.",
        *notes,
    ]
