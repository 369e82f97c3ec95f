"""The measurements hold a study's finalists, and the rounds of traffic that they have served."""

from dataclasses import dataclass, field
from typing import Any

from runtime.config import EngineConfig, FormatVersion
from runtime.errors import UserError
from tuner.measure.scoring import Score
from tuner.replay.costs import Timing
from tuner.storage.folder import StudyFolder, study_file
from tuner.storage.result import Equality, Stop
from tuner.workload.runs import Run

MIN_ROUNDS = 3  # With fewer there is no interval, and so no verdict.
_FILE = "rounds.json"


class FinalistError(UserError):
    """The engine could not serve with one finalist's config."""


@dataclass
class Finalist:
    """A finalist is a config that is measured. Other code names it by its index."""

    knobs: dict[str, Any]  # These are its values in the search space.
    config: EngineConfig
    complexity: tuple[int, ...]
    predicted: Score
    # Replay says that its queue grows under sustained load, which short rounds cannot show.
    overloaded: bool = False
    failure: str | None = None  # why it could not run
    equality: Equality = field(default_factory=Equality)
    flags: dict[str, Any] = field(default_factory=dict)
    current: bool = False  # It is the external engine's config as the user has it.
    may_win: bool = True

    @property
    def speculates(self) -> bool:
        return self.config.speculates


@dataclass
class Round:
    """In a round, several finalists serve the same requests, on one worker and within one run."""

    number: int  # It decides which requests those are.
    worker: str
    runs: dict[int, list[Run]]  # For each finalist that took part, a run for each load.
    # Where each config needs a launch, a block of rounds shares its launches and is named by its
    # first number. Finalist 0 opens the block, and is launched again to close it.
    block: int | None = None
    closing: list[Run] = field(default_factory=list)

    def passes(self, index: int) -> list[list[Run]]:
        """Return the finalist's runs from each of its launches."""
        return [self.runs[0], self.closing] if index == 0 and self.closing else [self.runs[index]]


@dataclass
class Measurements:
    """This is a study's `rounds.json`. Finalist 0 is a config without speculation."""

    format_version: FormatVersion = 1
    setting: str = ""  # A fingerprint of the engine and its speed when these were measured.
    measured_at: float = 0  # The Unix time of the first round.
    sizes: list[int] = field(default_factory=list)  # The requests in a round, for each load.
    finalists: list[Finalist] = field(default_factory=list)
    waiting: list[Finalist] = field(default_factory=list)  # These had no time or launch yet.
    rounds: list[Round] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    recorded: int = 0  # The prompts recorded for the interval, beyond those of the search.
    disturbed: int = 0  # The rounds that were dropped and measured again.
    # How many rounds there were each time that a run ended without a settled verdict.
    final_looks: list[int] = field(default_factory=list)
    ranked_again: bool = False
    decided: Stop | None = None  # Why measuring ended, if the last run reached a verdict.
    asked: dict[str, float] = field(default_factory=dict)  # The last run's budget and limits.
    launches: int = 0
    seconds: float = 0  # The time that earlier runs of this study took.

    @property
    def eligible(self) -> list[int]:
        """These finalists run, and have changed no answer."""
        return [
            index
            for index, finalist in enumerate(self.finalists)
            if not (finalist.failure or finalist.equality.faults)
        ]


def rounds_of(rounds: list[Round], *indices: int) -> list[Round]:
    """Return the rounds in which all of these finalists took part."""
    return [each for each in rounds if all(index in each.runs for index in indices)]


def read_measurements(folder: StudyFolder, study: str) -> Measurements:
    return folder.read(study_file(study, _FILE), Measurements) or Measurements()


def write_measurements(folder: StudyFolder, study: str, measurements: Measurements) -> None:
    folder.write(study_file(study, _FILE), Measurements, measurements)
