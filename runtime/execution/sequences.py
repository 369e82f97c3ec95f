"""The device keeps its own copy of the running requests, so a step needs no token from the host."""

import numpy as np
import torch
from torch import Tensor

from runtime.execution.plan import Rows
from runtime.execution.streams import Stream
from runtime.kernels.interface import Batch
from runtime.limits import BLOCK_TOKENS, MAX_K
from runtime.proposers.branching import WIDEST
from runtime.request import Request
from runtime.step import ScheduledRequest


class Sequences:
    """Each running request has a slot, which is its row in each of these tables.

    One further slot stays empty, and takes unwanted writes. Draft tokens wait to be verified in a
    slot's row of `tokens`, just past the sequence's length.
    """

    def __init__(self, slots: int, context: int, stream: Stream) -> None:
        self.spare_slot, self.stream = slots, stream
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

    def batch(self, rows: Rows, slots: np.ndarray, first: np.ndarray, tables: Tensor) -> Batch:
        """Return the batch for a pass that reads each entry from `first` places past its end."""
        upload, reads = self.stream.upload, rows.counts > 0
        row_slots, entry = upload(slots[rows.entry]), upload(rows.entry)
        ahead = (first[rows.entry] + rows.offset).astype(np.int32)
        positions = self.length[row_slots] + upload(ahead)
        columns = positions.long()
        block = tables[entry, columns // BLOCK_TOKENS]
        lengths = self.length[upload(np.where(reads, slots, self.spare_slot))]
        return Batch(
            tokens=self.tokens[row_slots, columns],
            positions=positions,
            slot_mapping=(positions % BLOCK_TOKENS).add(block, alpha=BLOCK_TOKENS),
            starts=upload(rows.starts.astype(np.int32)),
            context=lengths + upload(((first + rows.counts) * reads).astype(np.int32)),
            tables=tables,
            tree_mask=upload(np.zeros_like(rows.entry)),
            longest=int(rows.counts.max()),
        )
