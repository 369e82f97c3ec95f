"""This module reads arrival traces: Azure's, Mooncake's, BurstGPT's, or any table of timestamps."""

import re
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from runtime.errors import UserError
from tuner.workload.files import read_rows
from tuner.workload.prompts import names_prompts

MAX_REQUESTS = 30_000_000
HASH_BLOCK_TOKENS = 512  # what each of Mooncake's `hash_ids` stands for

_TELLING_ROWS = 5  # the first may have empty cells
_TIME_KEYS = ("timestamp", "time", "arrival", "arrivaltime", "arrivedat")
_INPUT_KEYS = ("contexttokens", "inputlength", "requesttokens", "inputtokens", "prompttokens")
_OUTPUT_KEYS = ("generatedtokens", "outputlength", "responsetokens", "outputtokens")
_COLUMNS = "a `prompt` column, or a trace's `timestamp`"
_GROUPED = re.compile(r"[0-9]{1,3}(?:[,. '\u2019\u00a0\u202f][0-9]{3})+")


@dataclass(frozen=True)
class Trace:
    seconds: np.ndarray  # from the first arrival, in order
    input_tokens: np.ndarray  # 0 where the trace does not say
    output_tokens: np.ndarray
    prefixes: list[list[int]]  # each request's `hash_ids`, or none at all
    failed: int  # requests with no output, which are left out

    @property
    def rate(self) -> float:
        return (len(self.seconds) - 1) / float(self.seconds[-1]) if self.seconds[-1] else 0.0


def _names_times(keys: set[str]) -> bool:
    return not keys.isdisjoint(_TIME_KEYS)


def is_trace(path: Path) -> bool:
    rows: Any = read_rows(path, lambda keys: _names_times(keys) or names_prompts(keys), _COLUMNS)
    with closing(rows):
        keys = {key for _, row in islice(rows, _TELLING_ROWS) for key in row}
    if not keys:
        raise UserError(f"{path} holds no prompts and no requests.")
    return (
        _names_times(keys) and not names_prompts(keys) and not keys & {"messages", "body", "turns"}
    )


def read_trace(name: str | Path) -> Trace:
    path = Path(name)
    try:
        status = path.stat()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    return _read_trace(path, (status.st_size, status.st_mtime_ns))


@lru_cache(maxsize=4)
def _read_trace(path: Path, _version: tuple[int, int]) -> Trace:
    from tuner.workload.timestamps import read_seconds  # only a trace needs pandas

    times, inputs, outputs, prefixes = [], [], [], []
    failed, milliseconds = 0, False
    for where, row in read_rows(path, _names_times, "a `timestamp` column"):
        try:
            time = _first(row, _TIME_KEYS)
            if not isinstance(time, str | int | float):
                raise ValueError("it has no `timestamp`")
            output, ids = _first(row, _OUTPUT_KEYS), row.get("hashids")
            if output is not None and not _count(output):
                failed += 1
                continue
            if ids is not None and not (isinstance(ids, list) and all(type(i) is int for i in ids)):
                raise ValueError("`hash_ids` must be a list of whole numbers")
            inputs.append(_count(_first(row, _INPUT_KEYS) or 0))
            outputs.append(_count(output or 0))
        except ValueError as error:
            raise UserError(f"{path}, {where}: {error}.") from error
        times.append(str(time))
        prefixes.append(ids or ())
        milliseconds |= "inputlength" in row  # Mooncake's unit; the others count seconds
        if len(times) > MAX_REQUESTS:
            raise UserError(f"{path} is over the limit of {MAX_REQUESTS:,} requests; cut it down.")
    if not times:
        raise UserError(f"{path} holds no requests.")
    seconds = read_seconds(path, times, 1e-3 if milliseconds else 1)
    order = np.argsort(seconds, kind="stable")
    shared = [list(prefixes[index]) for index in order] if any(prefixes) else []
    lengths = np.array(inputs)[order], np.array(outputs)[order]
    return Trace(seconds[order] - seconds.min(), *lengths, shared, failed)


def _first(row: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        if key in row:
            return row[key]
    return None


def _count(value: Any) -> int:
    """Read a count of tokens. It is whole, so a mark before three digits groups thousands."""
    text = str(value)
    if re.fullmatch(r"[0-9](\.[0-9]+)?[Ee]\+?0?[0-9]", text):  # as a spreadsheet may show it
        text = f"{float(text):.6f}"
    if not text.isascii() or not text.isdigit():
        text = re.sub(r"\D", "", text) if _GROUPED.fullmatch(text) else re.sub(r"[.,]0+$", "", text)
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise ValueError(f"`{str(value)[:40]}` is not a count of tokens")
    return int(text)
