"""A step as the device gets it: one table of integers, and the static sizes that go with it."""

from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from runtime.config import MAX_K
from runtime.step import Chunk, Work, bucket, verify_chunks

_FIELDS = 8
HEADER_ROWS = _FIELDS + MAX_K


class Plan(NamedTuple):
    """Views of the table, which has a column for each `Work`. The two pools' block ids alternate
    down its last rows, so that uploading only its top is enough for short sequences."""

    seat: Tensor
    behind: Tensor
    rows: Tensor
    k: Tensor
    depth: Tensor
    branches: Tensor
    draft_behind: Tensor
    draft_rows: Tensor
    lookup: Tensor  # [entries, MAX_K]
    target_tables: Tensor  # [entries, blocks]
    draft_tables: Tensor

    @classmethod
    def of(cls, table: Tensor) -> Self:
        pools = table[HEADER_ROWS::2].T, table[HEADER_ROWS + 1 :: 2].T
        return cls._make([*table[:_FIELDS].unbind(), table[_FIELDS:HEADER_ROWS].T, *pools])


def write_table(step: list[Work], entries: int, spare_seat: int) -> np.ndarray:
    blocks = max(max(len(w.request.target.blocks), len(w.request.draft.blocks)) for w in step)
    table = np.zeros((HEADER_ROWS + 2 * blocks, entries), np.int32)
    table[0] = spare_seat
    for work, column in zip(step, table.T, strict=False):
        request = work.request
        fields = request.seat, work.behind, work.rows, work.k, work.depth, work.branches
        header = *fields, work.draft_behind, work.draft_rows, *work.lookup
        column[: len(header)] = header
        for pool, lease in enumerate((request.target, request.draft)):
            column[HEADER_ROWS + pool :: 2][: len(lease.blocks)] = lease.blocks
    return table


class PassSize(NamedTuple):
    rows: int
    longest: int  # of any one entry


class Shape(NamedTuple):
    """All that a step's tensor shapes and control flow depend on. Padded, it takes few values."""

    entries: int
    k: int
    target: PassSize
    draft: PassSize  # the draft's first pass
    drafting: tuple[int, ...]  # entries that draft a first token, a second, and so on
    looks_up: bool
    chunks: tuple[Chunk, ...]
    sampled: bool
    filtered: bool

    @classmethod
    def of(cls, step: list[Work], verify_chunk: int, padded: bool) -> Self:
        def size(counts: list[int]) -> PassSize:
            rows = sum(counts)
            return PassSize(bucket(rows), bucket(rows)) if padded else PassSize(rows, max(counts))

        entries = bucket(len(step)) if padded else len(step)
        picking = [work for work in step if work.rows == work.behind]
        depths = [work.depth for work in step]
        return cls(
            entries=entries,
            k=max(work.k for work in step),
            target=size([work.rows + work.k for work in step]),
            draft=size([work.draft_rows for work in step]),
            drafting=tuple(
                entries if padded else sum(depth > position for depth in depths)
                for position in range(max(depths))
            ),
            looks_up=any(work.lookup for work in step),
            chunks=tuple(verify_chunks([w.k for w in picking], verify_chunk, entries * padded)),
            sampled=any(work.request.params.temperature for work in picking),
            filtered=any(work.request.params.filters for work in picking),
        )


class DeviceStep(NamedTuple):
    work: list[Work]
    shape: Shape
    plan: Plan
