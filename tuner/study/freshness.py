"""A run checks whether the timings and rounds of earlier runs still hold."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

from tuner.backends.probe import Speed
from tuner.measure.rounds import Measurements, read_measurements, write_measurements
from tuner.report.words import age_text, counted
from tuner.storage.folder import StudyFolder, fingerprint, study_file
from tuner.study.setup import Setup

_SAME_SPEED = 1.2
_TRIES = 3  # A passing hiccup should not cost a study its timings.


def check_freshness(setup: Setup) -> tuple[Speed, Measurements]:
    """Time the engine, and return its speed and the stored measurements that still hold."""
    backend, folder, progress = setup.backend, setup.folder, setup.progress
    progress.start("load", "Checking the engine's speed", 1)
    speed, notes = _check_speed(folder, backend.speed_key, backend.probe)
    progress.note(*notes)
    stored, setting = read_measurements(folder, setup.name), fingerprint(backend.speed_key, speed)
    if stored.setting == setting:
        return speed, stored
    if stored.rounds:
        progress.note(
            f"Not used: {counted(len(stored.rounds), 'round')} from "
            f"{age_text(stored.measured_at)}, as the engine or its speed has changed since."
        )
    elif not stored.setting and (folder.path / study_file(setup.name, "result.json")).exists():
        progress.note(
            "An earlier release measured this study's rounds without checking the engine's "
            "speed, so they are measured again."
        )
    fresh = Measurements(setting=setting, launches=stored.launches, seconds=stored.seconds)
    write_measurements(folder, setup.name, fresh)
    return speed, fresh


def _check_speed(
    folder: StudyFolder, setting: Any, probe: Callable[[], float]
) -> tuple[Speed, list[str]]:
    """Return the folder's Speed for this engine if it still holds, or else a new one.

    If the folder had one, a note says how the two compare.
    """
    name = f"cache/speed-{fingerprint(setting)}.json"
    earlier, seconds, notes = folder.read(name, Speed), probe(), []
    if earlier:
        probes = [seconds]
        while not (same := _alike(probes[-1], earlier.seconds)) and len(probes) < _TRIES:
            probes.append(probe())
        seconds = probes[-1] if same else median(probes)
        note = (
            f"A spot check found the engine at {earlier.seconds / seconds:.2f}x its speed of "
            f"{age_text(earlier.taken_at)}"
        )
        if same:
            return earlier, [f"{note}."]
        notes = [f"{note}, so its steps are timed again."]
    speed = Speed(seconds, time.time())
    folder.write(name, Speed, speed)
    return speed, notes


def _alike(first: float, second: float) -> bool:
    return max(first, second) < _SAME_SPEED * min(first, second)
