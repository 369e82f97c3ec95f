"""What a study folder holds at this moment, finished or not."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

from runtime.config import EngineConfig
from runtime.errors import UserError
from tuner import progress
from tuner.engines.files import BASE_FILE, BaseFile
from tuner.insights import acceptance_of_drafts
from tuner.replay.predictor import Predictor
from tuner.result import Acceptance, Finalist, Result
from tuner.space import short_name
from tuner.store import StudyFolder

if TYPE_CHECKING:
    import pandas as pd


@dataclass
class Findings:
    folder: StudyFolder
    status: progress.Status | None
    result: Result | None  # None while a study is running, or if none has finished

    @classmethod
    def of(cls, path: Path) -> Self:
        folder = StudyFolder(path)
        status, result = folder.read(progress.FILE, progress.Status), folder.result()
        return cls(folder, status, None if status and status.running else result)

    @classmethod
    def last_finished(cls, path: Path) -> Self:
        """Return the folder's result, even while another run is under way there."""
        folder = StudyFolder(path)
        return cls(folder, folder.read(progress.FILE, progress.Status), folder.result())

    @property
    def finished(self) -> Result:
        if self.result is None:
            raise UserError(f"{self.folder.path} has no finished study.")
        return self.result

    @property
    def base_file(self) -> BaseFile:
        """Of a study on an outside engine."""
        if found := self.folder.read(f"studies/{self.name}/{BASE_FILE}", BaseFile):
            return found
        raise UserError(f"{self.folder.path} has lost its {BASE_FILE}; run the study again.")

    @property
    def name(self) -> str:
        return self.result.study if self.result else self.status.study if self.status else ""

    @property
    def objective(self) -> str:
        source = self.result or self.status
        return source.objective if source else "throughput"

    @property
    def title(self) -> str:
        target = self.result.best["target"] if self.result else self.status and self.status.target
        return short_name(target or "No study")

    @property
    def finalists(self) -> list[Finalist]:
        source = self.result or self.status
        return source.finalists if source else []

    @property
    def predictor_file(self) -> str:
        return f"studies/{self.name}/replay.json"

    @cached_property
    def predictor(self) -> Predictor | None:
        return self.folder.read(self.predictor_file, Predictor)

    @cached_property
    def trials(self) -> "pd.DataFrame":
        from tuner.report.trial_table import trial_table  # `export` and `watch` need no pandas

        return trial_table(self.folder, self.name)

    @property
    def loads(self) -> list[str]:
        return [str(load) for load in self.predictor.study.workload.loads] if self.predictor else []

    @property
    def latency_metrics(self) -> list[str]:
        """Those of the SLO first."""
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
        """The speculative config to explain: the winner, or else the best that lost."""
        drafted = [f for f in self.finalists if f.config["draft"] != "none"]
        winner = self.result.winner if self.result else None
        if winner and winner in drafted:
            return EngineConfig.parse(winner.config)
        if drafted:
            return EngineConfig.parse(drafted[0].config)
        predictor = self.predictor
        if predictor and predictor.study.drafts:
            return predictor.plainest.replace(draft=predictor.study.drafts[-1])
        return None
