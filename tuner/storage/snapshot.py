"""A snapshot is what a study folder holds at one moment, whether or not the study has finished."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from runtime.errors import UserError
from tuner.storage.folder import StudyFolder
from tuner.storage.result import FinalistResult, Result
from tuner.storage.status import Status


@dataclass
class Snapshot:
    folder: StudyFolder
    status: Status | None
    result: Result | None

    @classmethod
    def of(cls, path: Path) -> Self:
        """Read the folder. While a study is running there, the snapshot has no result."""
        snapshot = cls.last_finished(path)
        if snapshot.status and snapshot.status.running:
            return cls(snapshot.folder, snapshot.status, None)
        return snapshot

    @classmethod
    def last_finished(cls, path: Path) -> Self:
        """Read the folder with its last result, even while another run is under way there."""
        folder = StudyFolder(path)
        return cls(folder, folder.status(), folder.result())

    @property
    def finished(self) -> Result:
        if self.result is None:
            raise UserError(f"{self.folder.path} has no finished study.")
        return self.result

    @property
    def name(self) -> str:
        if self.result:
            return self.result.study
        return self.status.study if self.status else ""

    @property
    def objective(self) -> str:
        source = self.result or self.status
        return source.objective if source else "throughput"

    @property
    def finalists(self) -> list[FinalistResult]:
        source = self.result or self.status
        return source.finalists if source else []
