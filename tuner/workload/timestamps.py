"""This module reads a trace's timestamps, as numbers or dates in any of the usual spellings."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from runtime.errors import UserError


def read_seconds(path: Path, texts: list[str], unit: float) -> np.ndarray:
    """Return the timestamps in seconds. Plain numbers count `unit` seconds each."""
    times = pd.Series(texts, dtype=str)
    commas = times[times.str.fullmatch(r"[0-9]+,[0-9]+")]
    if len(commas) and commas.str.fullmatch(r"[1-9][0-9]{0,2},[0-9]{3}").all():
        raise UserError(
            f"{path}: the timestamp `{commas.iloc[0]}` could have a decimal comma or group "
            "thousands. Write timestamps with a decimal point and no grouping."
        )
    times = times.str.replace(r"(?<=[0-9]),(?=[0-9]+$)", ".", regex=True)
    numbers = pd.to_numeric(times, errors="coerce").to_numpy(float)
    if np.isfinite(numbers).all():
        return numbers * (1e-3 if numbers.min() > 1e11 else unit)  # that large, epoch milliseconds
    if np.isfinite(numbers[0]):
        raise UserError(
            f"{path}: the timestamp `{times[~np.isfinite(numbers)].iloc[0]}` is no number."
        )
    return _dates(path, times)


def _dates(path: Path, times: pd.Series) -> np.ndarray:
    """Read dates. Only the gaps matter, so day and month may be ambiguous if both give the same."""
    iso = times.str.match(r"[0-9]{4}-").all()
    readings = []
    for options in [{"format": "ISO8601"}] if iso else [{"dayfirst": False}, {"dayfirst": True}]:
        with warnings.catch_warnings(action="ignore"):
            dates = pd.to_datetime(times, utc=True, errors="coerce", **options)
        if dates.notna().all():
            readings.append((dates - dates.min()).dt.total_seconds().to_numpy())
    if not readings:
        raise UserError(
            f"{path}: cannot read the timestamp `{times[dates.isna()].iloc[0][:40]}`. Write them "
            "all alike, as seconds or as 2027-01-31 18:30:00."
        )
    if not np.array_equal(readings[0], readings[-1]) and not times.str.match(r"[0-9]{4}").all():
        raise UserError(
            f"{path}: dates such as `{times.iloc[0]}` could start with the day or the month. Write "
            "them as 2027-01-31."
        )
    return readings[0]
