"""The monitor judges production against what a study measured and predicts."""

from pathlib import Path

import numpy as np

from runtime.config import EngineConfig
from runtime.errors import UserError
from runtime.limits import MAX_BATCH, MAX_K
from tuner.config.study import Limit
from tuner.engines.metrics import Reading
from tuner.measure.scoring import requests_to_estimate
from tuner.replay.acceptance import acceptance_probability, replay_answer, tokens_per_step
from tuner.search.predictor import read_predictor
from tuner.storage.snapshot import Snapshot
from tuner.watch.signals import Recommendation, Signals

_ENOUGH_TOKENS = 200
_DRIFT_ERRORS = 3  # standard errors, and also
_DRIFT_SHARE = 0.1  # this share of the acceptance length
LOAD_FACTOR = 2
_WORTH_CHANGING = 1.03


def slo_state(reading: Reading, limit: Limit) -> str:
    buckets = reading.indexed(f"{limit.metric}_bucket")
    if not buckets:
        return "not exported"
    total = buckets[-1][1]
    if total < requests_to_estimate(limit):
        return "too few requests"
    upper = next(bound for bound, count in buckets if count >= total * limit.percentile / 100)
    lower = max((bound for bound, _ in buckets if bound < upper), default=0)
    if upper <= limit.seconds:
        return "met"
    return "missed" if lower >= limit.seconds else f"unresolved: between {lower:g} and {upper:g} s"


class Monitor:
    def __init__(self, study: Path) -> None:
        snapshot = Snapshot.last_finished(study)
        result, predictor = snapshot.result, read_predictor(snapshot.folder, snapshot.name)
        if not result or not predictor:
            raise UserError(f"{study} has no finished study to compare with.")
        self._predictor, self.config = predictor, EngineConfig.parse(result.best)
        figures = result.winner.measured_figures.values() if result.winner else ()
        self.batches = [batch for each in figures if (batch := each["batch"])]
        self.limits, record = predictor.study.limits, predictor.simulator.record
        self._answer_tokens = float(np.mean([answer.length for answer in record.answers]))
        self._context = round(
            np.mean([len(p.tokens) for p in record.prompts]) + self._answer_tokens / 2
        )
        walks = (
            replay_answer(predictor.simulator, self.config, index)
            for index in range(len(record.prompts))
        )
        drafting = [[step for step in steps if step[0]] for steps in walks]
        # For each recorded answer that drafts at all: its steps, draft tokens and accepted tokens.
        self._recorded = np.array([(len(s), *np.sum(s, axis=0)) for s in drafting if s])

    @property
    def tuned_probability(self) -> float:
        if not len(self._recorded):
            return 0
        steps, drafted, accepted = self._recorded.sum(0)
        return acceptance_probability(1 + accepted / steps, drafted / steps)

    @property
    def break_even(self) -> float | None:
        """A step must yield this many tokens to pay for its draft, at the lightest tuned load."""
        batch = max(round(min(self.batches, default=1)), 1)
        if not ((k := self.config.k_at(batch)) and self._plain_chain):
            return None
        return self._step_seconds(batch, k) / self._step_seconds(batch, 0)

    def judge(self, reading: Reading, signals: Signals) -> None:
        """Fill in the SLO, the alerts and the recommendation."""
        signals.slo = {x.name: slo_state(reading, x) for x in self.limits}
        alerts = signals.alerts
        if missed := [name for name, state in signals.slo.items() if state == "missed"]:
            alerts["slo"] = f"The SLO is missed: {', '.join(missed)}."
        if signals.generation_tokens < _ENOUGH_TOKENS:
            return
        batch = min(max(round(signals.batch or min(self.batches, default=1)), 1), MAX_BATCH)
        low, high = min(self.batches, default=batch), max(self.batches, default=batch)
        if signals.batch and not low / LOAD_FACTOR <= signals.batch <= high * LOAD_FACTOR:
            alerts["load"] = (
                f"Batches of {signals.batch:.1f} are far from those tuned for; tune again."
            )
        if signals.acceptance_length and signals.mean_k and len(self._recorded):
            self._judge_acceptance(signals, signals.acceptance_length, signals.mean_k, batch)
        elif not signals.speculating and self.config.k_at(batch) and self.config.k != "auto":
            alerts["off"] = "Speculation is silently off: it was tuned on, and nothing is drafted."

    def _judge_acceptance(self, signals: Signals, length: float, k: float, batch: int) -> None:
        steps, _, accepted = self._recorded.T
        expected = signals.expected_acceptance_length = tokens_per_step(self.tuned_probability, k)
        # Answers differ far more than steps do, so both samples are as large as their answers.
        answers = signals.generation_tokens / self._answer_tokens
        spread = np.std(np.log1p(accepted / steps)) * np.sqrt(1 / len(steps) + 1 / answers)
        if abs(np.log(length / expected)) > max(_DRIFT_ERRORS * spread, _DRIFT_SHARE):
            signals.alerts["drift"] = (
                f"Acceptance drifted from {expected:.2f} to {length:.2f} tokens a step; tune again."
            )
        if self._plain_chain:
            self._recommend(signals, acceptance_probability(length, k), min(round(k), MAX_K), batch)

    @property
    def _plain_chain(self) -> bool:
        config = self.config
        extras = config.k == "auto" or config.tree_depth or config.copy_from
        return config.proposer.needs_kv and not extras

    def _step_seconds(self, batch: int, k: int) -> float:
        config = self.config.replace(k=k) if k else self.config.without_draft()
        return self._predictor.simulator.decode_seconds(config, batch, self._context)

    def _recommend(self, signals: Signals, probability: float, current: int, batch: int) -> None:
        def speed(k: int) -> float:
            return tokens_per_step(probability, k) / self._step_seconds(batch, k)

        best = max(range(max(current, 8) + 1), key=speed)
        if (gain := speed(best) / speed(current)) > _WORTH_CHANGING:
            signals.recommendation = Recommendation(k=best, predicted_gain=gain)
        if speed(0) / speed(current) > _WORTH_CHANGING:
            signals.alerts["losing"] = (
                f"At k = {current}, speculation is predicted to cost more than it gains."
            )
