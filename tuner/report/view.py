"""A view adds to a snapshot what the charts and pages derive from it."""

from functools import cached_property
from typing import TYPE_CHECKING

from runtime.config import EngineConfig
from tuner.config.labels import short_name
from tuner.search.predictions import acceptance_of_drafts
from tuner.search.predictor import Predictor, read_predictor
from tuner.storage.result import Acceptance
from tuner.storage.snapshot import Snapshot

if TYPE_CHECKING:
    import pandas as pd


class StudyView(Snapshot):
    @property
    def title(self) -> str:
        target = self.result.best["target"] if self.result else self.status and self.status.target
        return short_name(target or "No study")

    @cached_property
    def predictor(self) -> Predictor | None:
        return read_predictor(self.folder, self.name)

    @cached_property
    def trials(self) -> "pd.DataFrame":
        from tuner.report.trial_table import trial_table  # `export` and `watch` need no pandas

        return trial_table(self.folder, self.name)

    @property
    def loads(self) -> list[str]:
        return [str(load) for load in self.predictor.study.workload.loads] if self.predictor else []

    @property
    def latency_metrics(self) -> list[str]:
        """These are the latencies to chart. Those of the SLO come first."""
        limited = self.predictor.study.slo if self.predictor else {}
        return list(dict.fromkeys([*limited, "e2e_p95", "ttft_p95", "tpot_p95"]))

    @property
    def acceptance(self) -> list[Acceptance]:
        if self.result and self.result.acceptance:
            return self.result.acceptance
        predictor, lead = self.predictor, self.lead
        return acceptance_of_drafts(predictor, lead) if predictor and lead else []

    @property
    def lead(self) -> EngineConfig | None:
        """This is the speculative config to explain: the winner, or else the best that lost."""
        drafted = [finalist for finalist in self.finalists if finalist.speculates]
        winner = self.result.winner if self.result else None
        if winner and winner in drafted:
            return EngineConfig.parse(winner.config)
        if drafted:
            return EngineConfig.parse(drafted[0].config)
        predictor = self.predictor
        if predictor and predictor.study.drafts:
            return predictor.baseline_config.replace(draft=predictor.study.drafts[-1])
        return None
