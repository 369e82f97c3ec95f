"""This is the format of `result.json`. Every figure in it is marked as predicted or measured."""

from typing import Any, Literal

from pydantic import BaseModel

from runtime.config import FormatVersion
from runtime.proposers.registry import proposer_for
from tuner.config.engine import BUILTIN

CLOSE = 0.05  # A tie is a speedup shown to lie within this of 1.

Verdict = Literal["speculate", "no_speculation", "tie", "infeasible", "unconfirmed"]
SloStatus = Literal["met", "missed", "unknown"]  # of a limit
Stop = Literal["settled", "budget", "rounds", "launches", "interrupt"]  # why measuring ended
Config = dict[str, Any]
Figures = dict[str, dict[str, float]]  # by load, then by name


class Interval(BaseModel):
    """This is a measured value with its 95% interval. With too few rounds, the ends are None."""

    value: float | None = None
    low: float | None = None
    high: float | None = None


class Difference(BaseModel):
    """This says where two answers first differ, and how near the target was to either token."""

    position: int
    margin: float | None
    tolerance: float
    fault: bool


class Equality(BaseModel):
    compared: int = 0
    identical: int = 0
    differences: list[Difference] = []

    @property
    def faults(self) -> int:
        return sum(difference.fault for difference in self.differences)

    def add(self, difference: Difference | None) -> None:
        self.compared += 1
        if difference:
            self.differences.append(difference)
        else:
            self.identical += 1

    def __add__(self, other: "Equality") -> "Equality":
        return Equality(**{name: value + getattr(other, name) for name, value in self})


class FinalistResult(BaseModel):
    config: Config
    flags: Config = {}  # an external engine's, where they differ from the study's first values
    current: bool = False  # whether it is the external engine's config as it stood
    predicted: float  # the objective, by a cost model that its own rounds have not corrected
    measured: float | None
    predicted_figures: Figures
    measured_figures: dict[str, dict[str, float | None]] = {}  # None where it was not read
    speedup: Interval | None = None  # over the best baseline, on the rounds that both ran
    rounds: int = 0
    slo: dict[str, SloStatus] = {}
    unmet: list[str] = []  # the limits and other constraints that it is shown to miss
    unproven: list[str] = []  # the limits that it is not known to meet or to miss
    measured_seconds: dict[str, float] = {}  # in draft, score and verify
    measured_acceptance_by_position: list[float] | None = []
    equality: Equality = Equality()

    @property
    def speculates(self) -> bool:
        return proposer_for(self.config["draft"]).speculates


class KnobEffect(BaseModel):
    """Replay predicts this by moving one knob while the rest stay at the winner's values."""

    knob: str
    status: Literal["tuned", "default", "never bound", "pinned", "unused"]
    spread: float = 0  # the share of the objective that its worst value loses
    decides_feasibility: bool = False


class Acceptance(BaseModel):
    """Replay predicts this from one draft's record, at one k."""

    draft: str
    k: int
    by_position: list[float]
    length_by_category: dict[str, float]


class ParetoPoint(BaseModel):
    config: Config
    predicted: dict[str, float]


class Result(BaseModel):
    format_version: FormatVersion = 1
    study: str
    verdict: Verdict
    best: Config
    flags: Config = {}  # as a finalist's
    # Of the best speculative config over the best without, whichever won.
    speedup: Interval
    # For an external engine: the winner against its config as it stood, and the keys that differ.
    speedup_over_current: Interval | None = None
    changes: list[str] = []
    stopped_by: Stop | None = None  # Results of 0.1.0 do not say.
    measured_at: float | None = None  # the Unix time of the first round
    replayed_prompts: int | None = None  # to which replay carried `speedup` from the measured ones
    # For an unconfirmed verdict: estimates of the further measuring that would settle it.
    rounds_to_settle: int | None = None
    seconds_to_settle: float | None = None
    # The winner's throughput over that without speculation, by the requests in flight.
    predicted_speedup_by_batch: dict[int, float] = {}
    objective: str
    finalists: list[FinalistResult] = []
    trials: int = 0
    launches: int = 0  # of an external engine
    seconds: float
    pareto: list[ParetoPoint] = []
    knobs: list[KnobEffect] = []
    acceptance: list[Acceptance] = []
    # Keyed `speculation` and `baseline`.
    predicted_max_rate: dict[str, float] = {}
    measured_cost_per_million_tokens: dict[str, float] = {}
    slo: dict[str, float] = {}
    notes: list[str] = []
    engine: str = BUILTIN
    hardware: str
    versions: dict[str, str]
    revisions: dict[str, str]
    seeds: dict[str, int]

    @property
    def winner(self) -> FinalistResult | None:
        alike = [f for f in self.finalists if (f.config, f.flags) == (self.best, self.flags)]
        return next(iter(alike), None)

    @property
    def exportable(self) -> list[FinalistResult]:
        return [f for f in self.finalists if f.measured is not None and not f.equality.faults]

    @property
    def baseline(self) -> FinalistResult | None:
        """Return the finalist without speculation that the speedup is over."""
        plain = [f for f in self.finalists if not f.speculates]
        compared = [f for f in plain if f.measured is not None and f.speedup is None]
        return self.winner if self.winner in plain else next(iter(compared or plain), None)
