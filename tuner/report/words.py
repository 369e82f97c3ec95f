"""These phrases are shared by the summary, the notes, the charts and the exports."""

import time

from runtime.config import EngineConfig
from tuner.config.labels import label
from tuner.storage.result import FinalistResult, Interval


def config_label(config: dict) -> str:
    return label(EngineConfig.parse({"target": "-", **config}))


def finalist_label(finalist: FinalistResult) -> str:
    flags = "".join(f", {name}: {value}" for name, value in finalist.flags.items())
    return config_label(finalist.config) + flags


def speedup_text(speedup: Interval) -> str:
    value, low, high = speedup.value, speedup.low, speedup.high
    if value is None:
        return "not measured"
    interval = (
        f"95% interval {low:.2f} to {high:.2f}"
        if low and high
        else "too few rounds for an interval"
    )
    return f"{value:.2f}x ({interval})"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def duration_text(seconds: float) -> str:
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * length:
            return counted(round(seconds / length), unit)
    return counted(max(round(seconds), 1), "second")


def age_text(moment: float) -> str:
    return f"{duration_text(max(time.time() - moment, 0))} ago"
