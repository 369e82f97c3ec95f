"""Runs work on a launched engine, and keeps each launch's file and log in the study folder."""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from runtime.config import EngineConfig
from runtime.errors import UserError
from tuner.engines.adapter import Options, Report
from tuner.engines.files import BaseFile
from tuner.outside.launch import LastingError, LaunchError
from tuner.outside.testbed import Testbed
from tuner.space import label
from tuner.store import StudyFolder, replace_file

T = TypeVar("T")


class Launches:
    def __init__(self, base: BaseFile, folder: StudyFolder) -> None:
        self.base, self._folder = base, folder.path / "launches"
        self.count = 0
        self.start_seconds = 0.0  # of the slowest
        self.version: str | None = None
        self._logs: dict[str, Path] = {}  # by worker
        self._earlier = len(list(self._folder.glob("*.log")))

    def run(
        self, testbed: Testbed, config: EngineConfig, flags: Options, work: Callable[[Report], T]
    ) -> T:
        """An engine that is up with the same file is used again. A LaunchError names the log.

        A launch may fail for a passing reason, such as a taken port, so it gets a second try.
        """
        try:
            return self._try(testbed, config, flags, work)
        except LaunchError as error:
            if isinstance(error, LastingError):
                raise
        return self._try(testbed, config, flags, work)

    def _try(
        self, testbed: Testbed, config: EngineConfig, flags: Options, work: Callable[[Report], T]
    ) -> T:
        base, text = self.base, self.base.tuned(config, flags)
        if not testbed.runs(text):
            self.count += 1
            name = re.sub(r"\W+", "-", label(config), flags=re.ASCII).strip("-")[:60]
            log = self._folder / f"{self._earlier + self.count:02}-{name}.log"
            self._logs[testbed.name] = log
            replace_file(log.with_suffix(Path(base.adapter.file_name).suffix), text.encode(), True)
        log = self._logs[testbed.name]
        try:
            started = time.monotonic()
            report = testbed.start(base, text)
            self.start_seconds = max(self.start_seconds, time.monotonic() - started)
            if self.version not in (None, report.version):
                raise UserError(
                    f"{base.engine} changed from {self.version} to {report.version} during this "
                    "run. Run the same command to measure the new version."
                )
            result = work(report)
        except LaunchError as error:
            replace_file(log, base.hide(testbed.log()).encode())
            testbed.close()
            problem = f"{base.engine} failed with {label(config)}: {error}. Its log is {log}"
            raise type(error)(base.hide(problem)) from error
        replace_file(log, base.hide(testbed.log()).encode())
        return result
