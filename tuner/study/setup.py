"""Before its first phase, a study inspects its engine and finds its name."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import URL

from tuner.backends.protocol import Backend, EngineInfo, Services
from tuner.backends.registry import backend_for
from tuner.config.study import Study
from tuner.measure.workers import WorkerPool
from tuner.storage.database import server_url
from tuner.storage.folder import StudyFolder, fingerprint
from tuner.study.budget import Budget
from tuner.study.cache import StageCache
from tuner.study.progress import Progress
from tuner.workload.corpus import Corpus
from tuner.workload.prompts import Sample
from tuner.workload.traces import read_trace
from tuner.workload.windows import trace_notes

_NAMED_LAUNCHES = 8  # Stored studies are named with this number, whatever `launches` is.


@dataclass(frozen=True)
class Setup:
    """Every phase is given this. It is complete before the first phase starts."""

    study: Study
    name: str
    backend: Backend
    workers: WorkerPool
    folder: StudyFolder
    database: URL | None  # The trials go to this server, or else into the folder.
    cache: StageCache
    budget: Budget
    progress: Progress


def set_up(
    study: Study,
    sample: Sample,
    workers: WorkerPool,
    folder: StudyFolder,
    progress: Progress,
    started: float,
) -> Setup:
    """Inspect the engine and read the prompts. The budget counts from the Unix time `started`."""
    database = server_url(study.storage.get_secret_value()) if study.storage else None
    budget, progress.status.deadline = Budget(study.seconds, started), started + study.seconds
    cache = StageCache(folder, workers, progress, budget.left)
    services = Services(workers, folder, cache, progress)
    # Workers are sent the study, and need no password.
    backend = backend_for(study)(study.replace(storage=None), sample, services)
    corpus = backend.corpus
    progress.notes += backend.notes + corpus.notes
    progress.notes += trace_notes(study.workload, corpus.recorded, corpus.context)
    name = progress.status.study = backend.claim_name(_name(backend.study, backend.info, corpus))
    return Setup(backend.study, name, backend, workers, folder, database, cache, budget, progress)


def _name(study: Study, info: EngineInfo, corpus: Corpus) -> str:
    """Return a name that changes exactly when a trial or a measurement would."""
    study = study.replace(engine=study.engine.replace(launches=_NAMED_LAUNCHES))
    traces = [read_trace(name) for name in study.workload.trace]
    without_effect: Any = {
        **dict.fromkeys(("budget", "price_per_hour", "cluster"), True),
        "search": {"trials", "rounds", "finalists"},
        "workload": {"prompts"},
    }
    return fingerprint(
        study.model_dump(exclude=without_effect),
        info,
        [(prompt.tokens, prompt.params) for prompt in corpus.recorded + corpus.unseen],
        [(t.seconds.sum(), int(t.input_tokens.sum()), int(t.output_tokens.sum())) for t in traces],
    )
