"""A running study reports its progress in this file, which the dashboard reads."""

from typing import Literal

import psutil
from pydantic import BaseModel

from runtime.config import FormatVersion
from tuner.storage.result import FinalistResult

STATUS_FILE = "progress.json"

Phase = Literal["load", "record", "profile", "search", "confirm", "done"]


class LiveFigures(BaseModel):
    """These figures cover the last second of the measurement under way."""

    config: str
    throughput: float
    acceptance_rate: float
    step_seconds: float


class Status(BaseModel):
    format_version: FormatVersion = 1
    study: str = ""
    source: str | None = None  # the study file
    target: str
    objective: str
    phase: Phase = "load"
    task: str = ""
    done: float = 0
    total: float = 1
    deadline: float  # Unix time
    process: tuple[int, float]  # its id and its start time, since ids are reused
    live: LiveFigures | None = None
    finalists: list[FinalistResult] = []

    @property
    def running(self) -> bool:
        try:
            process = psutil.Process(self.process[0])
            alive = abs(process.create_time() - self.process[1]) < 2
            return self.phase != "done" and alive and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False
