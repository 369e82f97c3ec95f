"""Running requests as the device knows them, so that a step needs no token from the host."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from runtime.config import BLOCK_TOKENS, MAX_K
from runtime.execution.streams import Stream
from runtime.kernels.interface import Batch
from runtime.request import Request
from runtime.step import Work


class Rows(NamedTuple):
    """A ragged layout. Padding rows point at the last entry's offset 0."""

    entry: Tensor
    offset: Tensor
    live: Tensor
    starts: Tensor  # [entries + 1]


def spread(counts: Tensor, total: int) -> Rows:
    """`counts[entry]` rows for each entry in turn, padded to `total` rows."""
    starts = functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
    index = torch.arange(total, dtype=torch.int32, device=counts.device)
    entry = torch.searchsorted(starts[1:], index, right=True)
    live = entry < len(counts)
    entry = entry.clamp(max=len(counts) - 1)
    return Rows(entry, (index - starts[entry]) * live, live, starts)


class Sequences:
    """A row of each table for each seat, and a spare seat for padding to write to.

    Past its length, a seat's row of `tokens` is scratch: draft tokens wait there to be verified.
    """

    def __init__(self, seats: int, context: int, stream: Stream) -> None:
        self.spare_seat, self.stream = seats, stream
        device = stream.device
        self.tokens = torch.zeros(seats + 1, context + MAX_K + 1, dtype=torch.int32, device=device)
        self.length = torch.zeros(seats + 1, dtype=torch.int32, device=device)
        self.settings = torch.zeros(seats + 1, 4, device=device)  # as `Kernels.cutoff` takes them
        self.seeds = torch.zeros(seats + 1, dtype=torch.int64, device=device)
        self._seated: dict[int, tuple[Request, int]] = {}

    def seat(self, step: list[Work]) -> None:
        """Upload the requests that are new to their seats."""
        for work in step:
            request, params, seat = work.request, work.request.params, work.request.seat
            if self._seated.get(seat) != (request, work.epoch):
                self._seated[seat] = request, work.epoch
                settings = params.temperature, params.top_k, params.top_p, params.min_p
                self.stream.write(self.tokens[seat], np.array(request.tokens, np.int32))
                self.stream.write(self.settings[seat], np.array(settings, np.float32))
                self.length[seat].fill_(len(request.tokens))
                self.seeds[seat].fill_(request.seed)

    def batch(
        self, rows: Rows, seats: Tensor, first: Tensor, tables: Tensor, longest: int
    ) -> Batch:
        """A forward pass that reads each entry's sequence from position `first` on."""
        counts = rows.starts.diff()
        positions = (first[rows.entry] + rows.offset) * rows.live
        block = tables[rows.entry, positions // BLOCK_TOKENS]
        return Batch(
            tokens=self.tokens[seats[rows.entry], positions],
            positions=positions,
            slots=(block * BLOCK_TOKENS + positions % BLOCK_TOKENS).masked_fill(~rows.live, -1),
            starts=rows.starts,
            context=(first + counts) * (counts > 0),
            tables=tables,
            hidden=torch.zeros_like(rows.entry),
            longest=longest,
        )
