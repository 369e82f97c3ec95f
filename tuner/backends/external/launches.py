"""This module runs work on a launched engine, and keeps each launch's file and log."""

import re
import time
from collections.abc import Callable
from pathlib import Path

from runtime.config import EngineConfig
from runtime.errors import UserError
from tuner.backends.external.launch import LaunchError, PermanentLaunchError
from tuner.backends.external.worker import ExternalWorker
from tuner.config.labels import label
from tuner.engines.adapter import Options, ServerInfo
from tuner.engines.files import BaseFile
from tuner.storage.files import replace_file
from tuner.storage.folder import StudyFolder


class Launches:
    def __init__(self, base: BaseFile, folder: StudyFolder) -> None:
        self.base, self._folder = base, folder.path / "launches"
        self.count = 0
        self.start_seconds = 0.0  # of the slowest
        self.version: str | None = None
        self._logs: dict[str, Path] = {}  # by worker
        self._earlier = len(list(self._folder.glob("*.log")))

    def run[T](
        self,
        worker: ExternalWorker,
        config: EngineConfig,
        flags: Options,
        work: Callable[[ServerInfo], T],
    ) -> T:
        """Call `work` while the engine runs `config`. An engine with the same file is used again.

        A launch may fail for a passing reason, such as a taken port, so it gets a second try. A
        LaunchError names the log.
        """
        try:
            return self._try(worker, config, flags, work)
        except LaunchError as error:
            if isinstance(error, PermanentLaunchError):
                raise
        return self._try(worker, config, flags, work)

    def _try[T](
        self,
        worker: ExternalWorker,
        config: EngineConfig,
        flags: Options,
        work: Callable[[ServerInfo], T],
    ) -> T:
        base, text = self.base, self.base.tuned(config, flags)
        if not worker.runs(text):
            self.count += 1
            name = re.sub(r"\W+", "-", label(config), flags=re.ASCII).strip("-")[:60]
            log = self._folder / f"{self._earlier + self.count:02}-{name}.log"
            self._logs[worker.name] = log
            replace_file(log.with_suffix(Path(base.adapter.file_name).suffix), text.encode(), True)
        log = self._logs[worker.name]
        try:
            started = time.monotonic()
            server = worker.start(base, text)
            self.start_seconds = max(self.start_seconds, time.monotonic() - started)
            if self.version not in (None, server.version):
                raise UserError(
                    f"{base.engine} changed from {self.version} to {server.version} during this "
                    "run. Run the same command to measure the new version."
                )
            result = work(server)
        except LaunchError as error:
            replace_file(log, base.hide(worker.log()).encode())
            worker.close()
            problem = f"{base.engine} failed with {label(config)}: {error}. Its log is {log}"
            raise type(error)(base.hide(problem)) from error
        replace_file(log, base.hide(worker.log()).encode())
        return result
