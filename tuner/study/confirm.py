"""In the confirm phase, the search's finalists are measured against no speculation."""

from dataclasses import dataclass

from tuner.backends.protocol import Profile, Recording
from tuner.measure.loop import ConfirmLoop
from tuner.measure.results import finalist_result
from tuner.measure.rounds import Finalist, Measurements, write_measurements
from tuner.measure.schedules import ROUNDS_BEFORE_CORRECTION
from tuner.measure.traffic import Traffic
from tuner.measure.verdict import Analysis
from tuner.search.finalists import make_finalist, new_leaders, not_among, shortlist_finalists
from tuner.search.optimizer import Search
from tuner.storage.result import Stop
from tuner.study.round_sizes import round_sizes
from tuner.study.search import SEARCH_SHARE, store_predictor
from tuner.study.setup import Setup

_FURTHER_TRIALS = 60  # The search goes on for so many after measurement has changed the ranking.


@dataclass(frozen=True)
class Confirmation:
    stop: Stop
    traffic: Traffic
    analysis: Analysis
    to_settle: tuple[int, float] | None  # An unconfirmed verdict needs these rounds and seconds.
    out_of_launches: bool
    draft_failed: bool  # The engine could not run one of the drafts.


def confirm_finalists(
    setup: Setup, recording: Recording, profile: Profile, search: Search, measurements: Measurements
) -> Confirmation:
    """Add rounds to `measurements`, and analyse them all. Ctrl-C ends only the measuring."""
    study, backend, progress = setup.study, setup.backend, setup.progress
    measurements.timings += recording.timings
    traffic = Traffic(study, backend.corpus, measurements, profile.simulator(), backend)

    def save() -> None:
        write_measurements(setup.folder, setup.name, measurements)
        indices = range(len(measurements.finalists))
        shown = [finalist_result(traffic, measurements.rounds, index) for index in indices]
        progress.status.finalists = shown

    loop = ConfirmLoop(traffic, backend.schedule(traffic), setup.workers, setup.budget.left, save)
    try:
        runs = study.usual_rounds * (study.search.finalists + 1)
        progress.start("confirm", "Measuring the finalists", runs)
        stop = _Admission(setup, profile, search, traffic, loop).measure()
    except KeyboardInterrupt:
        if not measurements.finalists:
            raise
        stop = "interrupt"
    analysis, to_settle = loop.final(), None
    if analysis.verdict == "unconfirmed":
        to_settle = loop.to_settle(analysis)
    else:
        measurements.decided = None if stop == "interrupt" else stop
    out_of_launches = bool(measurements.waiting) and not loop.has_launches(1)
    return Confirmation(stop, traffic, analysis, to_settle, out_of_launches, bool(profile.failures))


class _Admission:
    """This decides which configs join the confirm loop, and when."""

    def __init__(
        self, setup: Setup, profile: Profile, search: Search, traffic: Traffic, loop: ConfirmLoop
    ) -> None:
        self._setup, self._profile, self._search = setup, profile, search
        self._traffic, self._loop, self._measurements = traffic, loop, traffic.measurements
        self._sweep_seconds = setup.budget.sweep_seconds

    def measure(self) -> Stop:
        """Go on from whatever earlier runs measured, and return why measuring ended."""
        measurements, before = self._measurements, self._measurements.asked
        raised = {name for name, value in self._limits().items() if value > before.get(name, 0)}
        retried = [each for each in measurements.finalists if each.failure]
        for finalist in retried:
            finalist.failure = None
        self._traffic.update_record()
        if measurements.rounds:
            self._correct_costs()
        if raised & {"trials", "finalists", "drafts"}:
            measurements.waiting += self._unknown(self._shortlist())
        joined = self._admit()
        more = bool(measurements.rounds and raised & {"budget", "rounds"})
        measurements.asked = self._limits()
        if measurements.decided and not (retried or joined or more):
            return measurements.decided
        measurements.decided = None
        stop = self._loop.run(self._after_batch, more, must_advance=not self._setup.cache.worked)
        self._correct_costs()
        return stop

    def _limits(self) -> dict[str, float]:
        """Return the amounts that a later run may have more of."""
        study = self._setup.study
        return {
            "budget": study.seconds,
            "rounds": study.usual_rounds,
            "finalists": study.search.finalists,
            "drafts": len(self._search.predictor.simulator.record.guesses),  # These could be run.
            "trials": len(self._search.tried),
        }

    def _shortlist(self) -> list[Finalist]:
        """Return the search's finalists. The first call also settles the size of a round."""
        search, backend, seconds = self._search, self._setup.backend, self._sweep_seconds
        count = self._setup.study.search.finalists
        shortlisted = shortlist_finalists(search, count, backend.finalist_reach, seconds)
        finalists = backend.finalists(shortlisted, search, seconds)
        if not self._measurements.sizes:
            each = backend.seconds_per_finalist(len(finalists), self._setup.budget.left())
            self._measurements.sizes = round_sizes(search.predictor, each)
        return finalists

    def _unknown(self, finalists: list[Finalist]) -> list[Finalist]:
        known = self._measurements.finalists + self._measurements.waiting
        return not_among(self._search, finalists, known)

    def _admit(self) -> int:
        """Let in as many waiting finalists as leave a verdict in reach, and return how many."""
        measurements, count = self._measurements, 0
        while count < len(measurements.waiting) and self._loop.affords(count + 1):
            count += 1
        measurements.finalists += measurements.waiting[:count]
        del measurements.waiting[:count]
        for finalist in measurements.finalists:
            constraints = self._search.predictor.predict(finalist.config).constraints
            finalist.overloaded = constraints.get("growing queue", 0) > 0
        return count

    def _after_batch(self) -> None:
        measurements = self._measurements
        if not measurements.ranked_again and len(measurements.rounds) >= ROUNDS_BEFORE_CORRECTION:
            self._correct_costs()
            measurements.waiting[:0] = self._unknown(self._overtakers())
            measurements.ranked_again, measurements.asked = True, self._limits()
        self._admit()

    def _overtakers(self) -> list[Finalist]:
        """Return the configs that the corrected costs put ahead of every finalist."""
        search, seconds = self._search, self._sweep_seconds
        known = self._measurements.finalists + self._measurements.waiting
        if not new_leaders(search, known, seconds):
            return []
        if self._loop.affords(1):
            deadline = self._setup.budget.deadline(SEARCH_SHARE / 4)
            search.run(len(search.tried) + _FURTHER_TRIALS, deadline)
        return [
            make_finalist(search, each, seconds) for each in new_leaders(search, known, seconds)
        ]

    def _correct_costs(self) -> None:
        simulator = self._profile.simulator(self._traffic)
        self._search.predictor = store_predictor(self._setup, simulator)
