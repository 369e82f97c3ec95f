"""A study reaches its engine only through the `Backend` protocol of this module."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from runtime.config import EngineConfig
from runtime.step import ScheduledRequest, StepOutput
from tuner.backends.probe import Speed
from tuner.config.study import Study
from tuner.engines.adapter import Options
from tuner.measure.rounds import Finalist
from tuner.measure.schedules import Schedule
from tuner.measure.traffic import Recorder, Traffic
from tuner.measure.workers import WorkerPool
from tuner.replay.costs import Timing
from tuner.replay.record import Answer
from tuner.replay.simulator import Simulator
from tuner.search.optimizer import Search
from tuner.storage.folder import StudyFolder
from tuner.storage.status import Phase
from tuner.workload.corpus import Corpus
from tuner.workload.prompts import Sample
from tuner.workload.runs import Run


@dataclass
class EngineInfo:
    """A study learns this from its engine before it sends any request."""

    base: EngineConfig  # It has no speculation, and holds whatever the engine chose for itself.
    hardware: str
    revisions: dict[str, str]
    versions: dict[str, str]


class Stage(NamedTuple):
    """A stage is a piece of recording or profiling whose value the study folder keeps."""

    phase: Phase
    task: str
    total: int  # This is the length of its progress bar.
    key: Any  # This holds all that the value depends on.
    kind: Any  # This is the type of the value.
    compute: Callable[[Any], Any]  # It takes a worker.
    worth_keeping: Callable[[Any], bool] = lambda _: True


class Cache(Protocol):
    """`tuner.study.cache.StageCache` implements and documents this."""

    def gather(self, stages: Sequence[Stage]) -> list[Any]: ...

    def extended(
        self, key: Any, kind: Any, count: int, compute: Callable[[Any, slice], list[Any]]
    ) -> list[Any]: ...


class Reporter(Protocol):
    """`tuner.study.progress.Progress` implements and documents this."""

    def start(self, phase: Phase, task: str, total: float) -> None: ...

    def advance(self, amount: float = 1) -> None: ...

    def observe(
        self, config: EngineConfig, step: list[ScheduledRequest], output: StepOutput
    ) -> None: ...

    def observe_run(self, config: EngineConfig, run: Run) -> None: ...


class Services(NamedTuple):
    """A backend is given these to do its work with."""

    workers: WorkerPool
    folder: StudyFolder
    cache: Cache
    progress: Reporter


class Recording(NamedTuple):
    answers: list[Answer]  # The target gave these to the corpus's recorded prompts.
    timings: list[Timing]  # These are the steps that it took, where the engine shows them.


class Profile(Protocol):
    """A profile holds all that replay needs: each draft's guesses, and the cost of steps."""

    @property
    def failures(self) -> list[str]:
        """Each of these says why the engine could not run a draft."""

    def simulator(self, traffic: Traffic | None = None) -> Simulator:
        """Return a simulator with a record of its own. Any `traffic` corrects its costs."""


class Backend(Recorder, Protocol):
    """Making a backend inspects its engine, and has the engine's tokenizer read the prompts.

    The backend runs in the tuner's process. It sends whatever touches a device to a worker, which
    may be on another machine and so uses no file of the study.
    """

    exports_metrics: bool  # A local worker is then a Prometheus collector.
    # Another draft is measured before a second k of the leader if replay puts it this close.
    finalist_reach: float
    study: Study  # Its search space holds only what the engine can do.
    info: EngineInfo
    corpus: Corpus
    notes: list[str]

    def __init__(self, study: Study, sample: Sample, services: Services) -> None: ...

    @staticmethod
    def dry_run(study: Study, sample: Sample, remote: bool) -> list[str]:
        """Make every check that needs no weights, and say what the study will take."""

    @staticmethod
    def remote_worker(study: Study) -> Any:
        """Return a worker that is ready for use. This is called on each node of a cluster."""

    @staticmethod
    def local_worker(study: Study, progress: Reporter) -> tuple[Any, float]:
        """Return a worker in this process, and the seconds that its downloads took."""

    @property
    def speed_key(self) -> Any:
        """This holds all that the engine's speed depends on, as far as it can be known."""

    @property
    def launches(self) -> int:
        """This counts how often the engine has been started again in this run."""

    def claim_name(self, name: str) -> str:
        """Return the name to store the study under, and keep there what its exports will need."""

    def probe(self) -> float:
        """Return `probe_seconds` for the engine without speculation."""

    def record(self) -> Recording:
        """Have the target answer the corpus's recorded prompts."""

    def profile(self, answers: list[Answer], speed: Speed) -> Profile:
        """Learn what each draft guesses of `answers`, and what steps cost at this `speed`."""

    def finalists(
        self, shortlisted: list[Finalist], search: Search, seconds: float
    ) -> list[Finalist]:
        """Return the configs to measure, in order of need. The first has no speculation."""

    def seconds_per_finalist(self, finalists: int, seconds_left: float) -> float:
        """Return how long each of so many finalists can be measured for."""

    def schedule(self, traffic: Traffic) -> Schedule:
        """Return the order in which this engine measures the finalists."""

    def changes(self, config: EngineConfig, flags: Options) -> list[str]:
        """Return the diff from the user's own config file to `config`."""
