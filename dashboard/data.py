"""The dashboard's reads are cached for as long as the files behind them stay the same."""

import sys
import threading
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import pandas as pd

from tuner.report.trial_table import trial_table
from tuner.report.view import StudyView
from tuner.search.predictor import Predictor, predictor_file
from tuner.storage.database import pointer_file
from tuner.storage.folder import StudyFolder
from tuner.storage.status import STATUS_FILE
from tuner.watch import history


def study_path() -> Path:
    return Path(sys.argv[1])


def stamp(path: Path) -> tuple[int, int]:
    try:
        status = path.stat()
    except OSError:
        return 0, 0
    return status.st_mtime_ns, status.st_size


class _GrowingTrials:
    """Trials are only ever added, so only the new ones are read."""

    def __init__(self, folder: StudyFolder, name: str) -> None:
        self._folder, self._name, self._lock = folder, name, threading.Lock()
        self._frame, self._stamp = pd.DataFrame(), (0, 0)

    def read(self) -> pd.DataFrame:
        with self._lock:
            folder = self._folder
            # A database server has no file to look at, but a study reports as it adds trials.
            served = (folder.path / pointer_file(self._name)).exists()
            now = stamp(folder.path / STATUS_FILE if served else folder.database)
            if now != self._stamp:
                replaced = not served and now[1] < self._stamp[1]
                known = pd.DataFrame() if replaced else self._frame
                after = int(known["trial"].iloc[-1]) if len(known) else -1
                new = trial_table(self._folder, self._name, after)
                self._frame, self._stamp = pd.concat([known, new], ignore_index=True), now
            return self._frame


@lru_cache(maxsize=8)
def _trials(path: Path, name: str) -> _GrowingTrials:
    return _GrowingTrials(StudyFolder(path), name)


@lru_cache(maxsize=4)
def _predictor(path: Path, file: str, version: tuple[int, int]) -> Predictor | None:
    return StudyFolder(path).read(file, Predictor)


@dataclass
class CachedView(StudyView):
    """Files are stamped before anything is drawn, so that no later change is missed."""

    def __post_init__(self) -> None:
        status, folder = self.status, self.folder.path
        self.measuring = bool(status and status.phase == "confirm" and status.running)
        # Charts wait for measuring to end, as drawing them would slow it.
        self._fitted = None if self.measuring else stamp(folder / predictor_file(self.name))
        self.watch_version = bool(self.result), stamp(folder / history.FILE)

    @property
    def version(self) -> tuple:
        return self.name, bool(self.result), len(self.trials), self._fitted

    @cached_property
    def trials(self) -> pd.DataFrame:
        return _trials(self.folder.path, self.name).read()

    @cached_property
    def predictor(self) -> Predictor | None:
        path, file = self.folder.path, predictor_file(self.name)
        return _predictor(path, file, stamp(path / file))


def load() -> CachedView:
    return CachedView.of(study_path())
