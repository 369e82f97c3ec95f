"""A plan holds a step as arrays on the host. An entry is one request's part of the step.

The host knows how many rows each entry has, so it works out every layout itself. Only the
sequences' tokens and lengths are the device's own.
"""

from operator import attrgetter
from typing import NamedTuple, Self

import numpy as np

from runtime.blocks import BlockTable
from runtime.step import ScheduledRequest

_FIELDS = attrgetter(
    "request.slot", "uncomputed", "rows", "k", "depth", "width", "draft_uncomputed", "draft_rows"
)


class Rows(NamedTuple):
    """This is a ragged layout, in which each entry in turn has some rows."""

    counts: np.ndarray  # [entries]
    starts: np.ndarray  # [entries + 1]
    entry: np.ndarray  # [rows]
    offset: np.ndarray  # [rows], within the entry

    @classmethod
    def of(cls, counts: np.ndarray) -> Self:
        starts = np.zeros(len(counts) + 1, np.int64)
        counts.cumsum(out=starts[1:])
        entry = np.arange(len(counts)).repeat(counts)
        return cls(counts, starts, entry, np.arange(len(entry)) - starts[entry])


class Plan(NamedTuple):
    """Each array has an item for each entry, and is named after a field of `ScheduledRequest`."""

    requests: list[ScheduledRequest]
    slot: np.ndarray
    uncomputed: np.ndarray
    rows: np.ndarray
    k: np.ndarray
    depth: np.ndarray
    width: np.ndarray
    draft_uncomputed: np.ndarray
    draft_rows: np.ndarray
    largest_k: int
    picking: int  # This many entries, from the first on, pick a token.
    sampled: bool  # whether any of those has a temperature
    filtered: bool  # and whether any has top-k, top-p or min-p

    @classmethod
    def of(cls, step: list[ScheduledRequest]) -> Self:
        params = [each.request.params for each in step if each.rows == each.uncomputed]
        sampled, filtered = any(p.temperature for p in params), any(p.filters for p in params)
        columns = np.array(list(map(_FIELDS, step)), np.int64).T.copy()
        return cls._make([step, *columns, int(columns[3].max()), len(params), sampled, filtered])


def stack_tables(tables: list[BlockTable]) -> np.ndarray:
    """Return the block ids as [entries, blocks], padded with 0."""
    stacked = np.zeros((len(tables), max(1, *(len(table.blocks) for table in tables))), np.int32)
    for row, table in zip(stacked, tables, strict=True):
        row[: len(table.blocks)] = table.blocks
    return stacked
