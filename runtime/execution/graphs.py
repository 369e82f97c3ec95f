"""A model's passes are captured as graphs, one for each of a fixed set of sizes.

A pass is most of a step's kernel launches, and it is the same under every config. So serving never
captures, and a change of k costs nothing. The few kernels between passes are launched as they come.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from runtime.kernels.interface import Array, Batch
from runtime.limits import BLOCK_TOKENS, GRAPH_ROWS, MAX_K
from runtime.models.transformer import Transformer
from runtime.proposers.branching import WIDEST
from runtime.step import padded_rows

# This takes a function, and returns one that repeats its work on the same buffers.
Capture = Callable[[Callable[[], Tensor]], Callable[[], Tensor]]

SIZES = sorted({padded_rows(rows) for rows in range(1, GRAPH_ROWS + 1)})


class PassGraphs:
    """The graphs hold only the addresses of the weights and the cache, and keep neither alive."""

    @torch.inference_mode()
    def __init__(self, model: Transformer, cache: Array, entries: int, capture: Capture) -> None:
        zeros = partial(torch.zeros, dtype=torch.int32, device=model.kernels.device)
        blocks = (model.shape.context + WIDEST * MAX_K) // BLOCK_TOKENS + 2
        # At first no entry has a row, so the passes that capturing runs leave the cache as it is.
        whole = Batch(
            *(zeros(GRAPH_ROWS), zeros(GRAPH_ROWS), zeros(GRAPH_ROWS) - 1),
            *(zeros(entries + 1), zeros(entries), zeros(entries, blocks), zeros(GRAPH_ROWS).long()),
            longest=GRAPH_ROWS,
        )
        self._inputs = whole
        # The largest goes first, so that the others fit in its scratch memory.
        self._replays = {
            rows: capture(partial(model.forward, _first(whole, rows, entries), cache))
            for rows in reversed(SIZES)
        }

    def fits(self, batch: Batch) -> bool:
        return len(batch.tokens) <= GRAPH_ROWS and len(batch.context) <= len(self._inputs.context)

    def forward(self, batch: Batch) -> Tensor:
        rows, (entries, blocks) = len(batch.tokens), batch.tables.shape
        padded, inputs = padded_rows(rows), _first(self._inputs, rows, entries)
        torch._foreach_copy_(inputs[:5], batch[:5])
        inputs.tables[:, :blocks] = batch.tables
        inputs.tree_mask.copy_(batch.tree_mask)
        self._inputs.starts[entries + 1 :].fill_(rows)
        self._inputs.slot_mapping[rows:padded].fill_(-1)
        return self._replays[padded]()[:rows]


def _first(batch: Batch, rows: int, entries: int) -> Batch:
    return Batch(
        *(batch.tokens[:rows], batch.positions[:rows], batch.slot_mapping[:rows]),
        *(batch.starts[: entries + 1], batch.context[:entries], batch.tables[:entries]),
        *(batch.tree_mask[:rows], rows),
    )
