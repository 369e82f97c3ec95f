"""The confirm phase: which candidates join the loop and when, and the result that follows."""

from collections.abc import Callable
from dataclasses import dataclass

from tuner import insights
from tuner.k_schedule import speedups_by_batch, with_safe_schedule
from tuner.measure.finalists import judged_finalists
from tuner.measure.loop import ConfirmLoop
from tuner.measure.rounds import Candidate, rounds_of
from tuner.measure.schedules import ROUNDS_BEFORE_CORRECTION
from tuner.measure.traffic import Traffic
from tuner.replay.predictor import Predictor
from tuner.report.summary import counted
from tuner.result import Result, Stop
from tuner.scoring import most_in_flight
from tuner.search import Search
from tuner.study.candidates import make_candidate, new_leaders, not_among
from tuner.study.notes import prediction_notes, steadiness_notes


@dataclass
class Confirmation:
    search: Search
    traffic: Traffic
    loop: ConfirmLoop
    shortlist: Callable[[], list[Candidate]]  # The search's finalists, a baseline first.
    corrected: Callable[[], Predictor]  # With a cost model that the rounds so far have corrected.
    search_on: Callable[[], None]
    sweep_seconds: float

    def __post_init__(self) -> None:
        self._measurements, self._study = self.traffic.measurements, self.traffic.study

    def run(self, must_advance: bool) -> Stop:
        """Go on from whatever earlier runs measured, and return why measuring ended."""
        measurements, before = self._measurements, self._measurements.asked
        raised = {name for name, value in self._asked().items() if value > before.get(name, 0)}
        retried = [each for each in measurements.candidates if each.failure]
        for candidate in retried:
            candidate.failure = None
        self.traffic.record(0)
        if measurements.rounds:
            self._correct()
        if raised & {"trials", "finalists", "drafts"}:
            measurements.waiting += self._fresh(self.shortlist())
        joined = self._admit()
        more = bool(measurements.rounds and raised & {"budget", "rounds"})
        measurements.asked = self._asked()
        if measurements.decided and not (retried or joined or more):
            return measurements.decided
        measurements.decided = None
        stop = self.loop.run(self._after_batch, more, must_advance)
        self._correct()
        return stop

    def conclude(self, result: Result, stop: Stop) -> None:
        """Fill in `result` from all that is measured."""
        measurements, standing = self._measurements, self.loop.final()
        best = standing.candidates[standing.best]
        # Its schedule dates from before the correction, and may change where it was never in use.
        runs = [
            run
            for each in rounds_of(standing.rounds, standing.best)
            for run in each.runs[standing.best]
        ]
        largest = max(map(most_in_flight, runs), default=0)
        best.config = with_safe_schedule(
            self.search.predictor, best.config, self.sweep_seconds, largest
        )
        result.verdict, result.best, result.flags = (
            standing.verdict,
            best.config.as_dict(),
            best.flags,
        )
        result.speedup = standing.interval(standing.contender, standing.baseline)
        if standing.speedup and standing.speedup.replayed:
            result.replayed_prompts = standing.speedup.seen
        result.finalists = judged_finalists(self.traffic, standing)
        result.measured_at = measurements.measured_at or None
        for index in measurements.able:
            if standing.candidates[index].current and standing.leaders:
                result.speedup_over_current = standing.interval(standing.best, index)
        if standing.verdict != "unconfirmed":
            measurements.decided = None if stop == "interrupt" else stop
        elif needed := self.loop.to_settle(standing):
            result.rounds_to_settle, result.seconds_to_settle = needed
        result.notes += steadiness_notes(measurements, standing)
        result.notes += prediction_notes(result.finalists, result.objective)
        result.notes += self._waiting_notes()
        result.predicted_speedup_by_batch = speedups_by_batch(self.search.predictor, best.config)
        insights.explain(result, standing, self.search, self.sweep_seconds)

    def _asked(self) -> dict[str, float]:
        """Return what a later run may have more of."""
        return {
            "budget": self._study.seconds,
            "rounds": self._study.usual_rounds,
            "finalists": self._study.search.finalists,
            "drafts": len(self.search.predictor.simulator.record.guesses),  # that could be run
            "trials": len(self.search.tried),
        }

    def _fresh(self, candidates: list[Candidate]) -> list[Candidate]:
        known = self._measurements.candidates + self._measurements.waiting
        return not_among(self.search, candidates, known)

    def _admit(self) -> int:
        """Let in as many waiting candidates as leave a verdict in reach, and return how many."""
        measurements, count = self._measurements, 0
        while count < len(measurements.waiting) and self.loop.affords(count + 1):
            count += 1
        measurements.candidates += measurements.waiting[:count]
        del measurements.waiting[:count]
        self._predict_overloads()
        return count

    def _after_batch(self) -> None:
        """Once, correct the cost model and take a second look at the ranking."""
        measurements, search = self._measurements, self.search
        if not measurements.ranked_again and len(measurements.rounds) >= ROUNDS_BEFORE_CORRECTION:
            self._correct()
            known = measurements.candidates + measurements.waiting
            if new_leaders(search, known, self.sweep_seconds):
                if self.loop.affords(1):
                    self.search_on()
                leaders = new_leaders(search, known, self.sweep_seconds)
                fresh = [make_candidate(search, each, self.sweep_seconds) for each in leaders]
                measurements.waiting[:0] = self._fresh(fresh)
            measurements.ranked_again, measurements.asked = True, self._asked()
        self._admit()

    def _correct(self) -> None:
        self.search.predictor = self.corrected()

    def _predict_overloads(self) -> None:
        for candidate in self._measurements.candidates:
            constraints = self.search.predictor.predict(candidate.config).constraints
            candidate.overloaded = constraints.get("growing queue", 0) > 0

    def _waiting_notes(self) -> list[str]:
        if not (waiting := len(self._measurements.waiting)):
            return []
        short = "`budget`" if self.loop.has_launches(1) else "`engine.launches`"
        return [
            f"{short} left no room to measure {counted(waiting, 'more config')}. The same command "
            "goes on with that."
        ]
