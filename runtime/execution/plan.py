"""The device gets a step as one table of integers, and the static sizes that go with it.

An entry is one request's part of the step.
"""

from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from runtime.limits import MAX_K
from runtime.step import ScheduledRequest, VerifyChunk, bucket, verify_chunks

_FIELDS = 8
HEADER_ROWS = _FIELDS + MAX_K


class Plan(NamedTuple):
    """These are views of the table, which has a column for each `ScheduledRequest`.

    The two pools' block ids alternate down its last rows, so that short sequences need only the top
    of it uploaded.
    """

    slot: Tensor
    uncomputed: Tensor
    rows: Tensor
    k: Tensor
    depth: Tensor
    width: Tensor
    draft_uncomputed: Tensor
    draft_rows: Tensor
    lookup: Tensor  # [entries, MAX_K]
    target_tables: Tensor  # [entries, blocks]
    draft_tables: Tensor

    @classmethod
    def of(cls, table: Tensor) -> Self:
        pools = table[HEADER_ROWS::2].T, table[HEADER_ROWS + 1 :: 2].T
        return cls._make([*table[:_FIELDS].unbind(), table[_FIELDS:HEADER_ROWS].T, *pools])


def write_table(step: list[ScheduledRequest], entries: int, padding_slot: int) -> np.ndarray:
    blocks = max(max(len(w.request.target.blocks), len(w.request.draft.blocks)) for w in step)
    table = np.zeros((HEADER_ROWS + 2 * blocks, entries), np.int32)
    table[0] = padding_slot
    for scheduled, column in zip(step, table.T, strict=False):
        request = scheduled.request
        fields = (
            request.slot,
            scheduled.uncomputed,
            scheduled.rows,
            scheduled.k,
            scheduled.depth,
            scheduled.width,
        )
        header = *fields, scheduled.draft_uncomputed, scheduled.draft_rows, *scheduled.lookup
        column[: len(header)] = header
        for pool, block_table in enumerate((request.target, request.draft)):
            column[HEADER_ROWS + pool :: 2][: len(block_table.blocks)] = block_table.blocks
    return table


class PassSize(NamedTuple):
    rows: int
    longest: int  # of any one entry


class Shape(NamedTuple):
    """A step's tensor shapes and control flow depend on nothing but this.

    Padding leaves it with few distinct values, so that CUDA graphs can be reused.
    """

    entries: int
    k: int
    target: PassSize
    draft: PassSize  # the draft's first pass
    drafting: tuple[int, ...]  # the rows that guess a first token, a second, and so on
    looks_up: bool
    chunks: tuple[VerifyChunk, ...]
    sampled: bool
    filtered: bool

    @classmethod
    def of(cls, step: list[ScheduledRequest], verify_chunk: int, padded: bool) -> Self:
        def size(counts: list[int]) -> PassSize:
            rows = sum(counts)
            return PassSize(bucket(rows), bucket(rows)) if padded else PassSize(rows, max(counts))

        entries = bucket(len(step)) if padded else len(step)
        picking = [scheduled for scheduled in step if scheduled.rows == scheduled.uncomputed]

        def drafting(ahead: int) -> int:
            widths = [max(each.width, 1) if ahead else 1 for each in step if each.depth > ahead]
            return entries * max(widths) if padded else sum(widths)

        return cls(
            entries=entries,
            k=max(scheduled.k for scheduled in step),
            target=size([scheduled.rows + scheduled.k for scheduled in step]),
            draft=size([scheduled.draft_rows for scheduled in step]),
            drafting=tuple(map(drafting, range(max(scheduled.depth for scheduled in step)))),
            looks_up=any(scheduled.lookup for scheduled in step),
            chunks=tuple(
                verify_chunks([w.k for w in picking], verify_chunk, entries if padded else 0)
            ),
            sampled=any(scheduled.request.params.temperature for scheduled in picking),
            filtered=any(scheduled.request.params.filters for scheduled in picking),
        )


class DeviceStep(NamedTuple):
    requests: list[ScheduledRequest]
    shape: Shape
    plan: Plan
