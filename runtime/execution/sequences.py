"""The device keeps its own copy of the running requests, so a step needs no token from the host."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from runtime.execution.streams import Stream
from runtime.kernels.interface import Batch
from runtime.limits import BLOCK_TOKENS, MAX_K
from runtime.proposers.branching import WIDEST
from runtime.request import Request
from runtime.step import ScheduledRequest


class Rows(NamedTuple):
    """This is a ragged layout of rows. Padding rows point at the last entry's offset 0."""

    entry: Tensor
    offset: Tensor
    live: Tensor
    starts: Tensor  # [entries + 1]


def spread(counts: Tensor, total: int) -> Rows:
    """Lay out `counts[entry]` rows for each entry in turn, padded to `total` rows."""
    starts = functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
    index = torch.arange(total, dtype=torch.int32, device=counts.device)
    entry = torch.searchsorted(starts[1:], index, right=True)
    live = entry < len(counts)
    entry = entry.clamp(max=len(counts) - 1)
    return Rows(entry, (index - starts[entry]) * live, live, starts)


class Sequences:
    """Each running request has a slot, which is its row in each of these tables.

    One further slot takes the writes of padding. Draft tokens wait to be verified in a slot's row
    of `tokens`, just past the sequence's length.
    """

    def __init__(self, slots: int, context: int, stream: Stream) -> None:
        self.padding_slot, self.stream = slots, stream
        device = stream.device
        columns = context + WIDEST * MAX_K + 1
        self.tokens = torch.zeros(slots + 1, columns, dtype=torch.int32, device=device)
        self.length = torch.zeros(slots + 1, dtype=torch.int32, device=device)
        self.settings = torch.zeros(slots + 1, 4, device=device)  # as `Kernels.cutoff` takes them
        self.seeds = torch.zeros(slots + 1, dtype=torch.int64, device=device)
        self._occupants: dict[int, tuple[Request, int]] = {}

    def upload_new(self, step: list[ScheduledRequest]) -> None:
        """Upload the requests that are new to their slots."""
        for scheduled in step:
            request, params, slot = (
                scheduled.request,
                scheduled.request.params,
                scheduled.request.slot,
            )
            if self._occupants.get(slot) != (request, scheduled.epoch):
                self._occupants[slot] = request, scheduled.epoch
                settings = params.temperature, params.top_k, params.top_p, params.min_p
                self.stream.write(self.tokens[slot], np.array(request.tokens, np.int32))
                self.stream.write(self.settings[slot], np.array(settings, np.float32))
                self.length[slot].fill_(len(request.tokens))
                self.seeds[slot].fill_(request.seed)

    def batch(
        self, rows: Rows, slots: Tensor, first: Tensor, tables: Tensor, longest: int
    ) -> Batch:
        """Return the batch for a pass that reads each entry's sequence from `first` on."""
        counts = rows.starts.diff()
        positions = (first[rows.entry] + rows.offset) * rows.live
        block = tables[rows.entry, positions // BLOCK_TOKENS]
        return Batch(
            tokens=self.tokens[slots[rows.entry], positions],
            positions=positions,
            slot_mapping=(block * BLOCK_TOKENS + positions % BLOCK_TOKENS).masked_fill(
                ~rows.live, -1
            ),
            starts=rows.starts,
            context=(first + counts) * (counts > 0),
            tables=tables,
            tree_mask=torch.zeros_like(rows.entry),
            longest=longest,
        )
