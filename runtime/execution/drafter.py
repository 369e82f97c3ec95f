"""A draft model guesses in k passes, each of which feeds the next on the device."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from runtime.config import EngineConfig
from runtime.execution.beam import Beam, Nodes
from runtime.execution.plan import Plan, Rows
from runtime.execution.pools import Pool
from runtime.execution.sequences import Sequences
from runtime.kernels.interface import Batch, Distribution
from runtime.kernels.noise import fork
from runtime.limits import MAX_K
from runtime.proposers.branching import stop_after, sure_passes
from runtime.sampling.adjust import distribution

DRAFT_STREAM = 1


def fit_vocabulary(logits: Tensor, vocabulary: int) -> Tensor:
    """Pad or cut logits to `vocabulary`, since models may pad their embeddings differently."""
    missing = vocabulary - logits.shape[1]
    return functional.pad(logits, (0, missing), value=-torch.inf) if missing else logits


class ModelDrafter:
    def __init__(
        self, config: EngineConfig, pool: Pool, vocabulary: int, sequences: Sequences
    ) -> None:
        self._branches, self._chunk = config.tree_depth > 0, config.verify_chunk
        self._pool, self._model = pool, pool.model
        self._vocabulary, self._sequences = vocabulary, sequences
        # The ratio test and block verification need the draft's distributions again. Its hidden
        # states are far smaller to keep than its logits.
        self.independent = config.verification in ("ratio", "block")
        shape = config.max_batch, config.max_k + 1, pool.model.shape.width * self.independent
        self.hidden = pool.blocks.new_zeros(shape, dtype=pool.model.kernels.compute_dtype)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self._model.logits(hidden)
        if self.independent:  # a broken draft must still be a distribution, or it would bias
            logits = logits.nan_to_num(0, 0, 0)
        return fit_vocabulary(logits, self._vocabulary)

    def propose(self, plan: Plan) -> Nodes | None:
        """Catch up, and draft. Chains go after each sequence's end, and trees are returned."""
        upload, reading = self._sequences.stream.upload, Rows.of(plan.draft_rows)
        hidden = self._pool.forward(self._batch(plan, reading, -plan.draft_uncomputed))
        if not plan.depth.any():
            return None
        rows = Rows.of(np.sign(plan.depth))
        hidden = hidden[upload(reading.starts[rows.entry + 1] - 1)]
        if self._branches:
            return self._grow_trees(plan, rows, hidden)
        for ahead in range(plan.depth.max()):
            if ahead:
                rows = Rows.of((plan.depth > ahead).astype(np.int64))
                first = np.full_like(plan.depth, ahead - 1)
                hidden = self._pool.forward(self._batch(plan, rows, first))
            if self.independent:
                self.hidden[:, ahead][upload(rows.entry)] = hidden
            for asked, seeds, positions, slots in self._guesses(plan, rows, hidden, ahead):
                picks = self._model.kernels.pick(asked, seeds, positions)
                self._sequences.tokens[slots, positions] = picks.clamp(min=0)
        return None

    def _grow_trees(self, plan: Plan, rows: Rows, hidden: Tensor) -> Nodes:
        beam, kernels = Beam(plan, self._sequences), self._model.kernels
        # To stop early, the host must wait for the device.
        sure = MAX_K if self._sequences.stream.overlaps else max(map(sure_passes, plan.requests))
        for ahead in range(plan.depth.max()):
            if ahead >= sure and not beam.promising:
                stop_after(plan.requests, ahead)
                break
            if ahead:
                rows = Rows.of((plan.depth > ahead) * beam.width)
                batch = self._batch(plan, rows, (ahead - 1) * beam.width)
                hidden = self._pool.forward(beam.place(rows, batch))
            found = [
                kernels.best_options(asked, seeds, positions, plan.sampled)
                for asked, seeds, positions, _ in self._guesses(plan, rows, hidden, ahead)
            ]
            beam.advance(rows, *map(torch.cat, zip(*found, strict=True)))
        return beam.likeliest(plan.largest_k)

    def _batch(self, plan: Plan, rows: Rows, first: np.ndarray) -> Batch:
        batch = self._sequences.batch(rows, plan.slot, first, self._pool.tables)
        if self._model.shape.vocabulary < self._vocabulary:
            batch.tokens.clamp_(max=self._model.shape.vocabulary - 1)
        return batch

    def _guesses(
        self, plan: Plan, rows: Rows, hidden: Tensor, ahead: int
    ) -> Iterator[tuple[Distribution, Tensor, Tensor, Tensor]]:
        """Yield the rows' distributions in chunks, with their seeds, positions and slots."""
        sequences, kernels = self._sequences, self._model.kernels
        for start in range(0, len(hidden), self._chunk):
            entries = rows.entry[start : start + self._chunk]
            slots = sequences.stream.upload(plan.slot[entries])
            length, seeds = sequences.length[slots], sequences.seeds[slots]
            positions = length + ahead
            if self.independent:
                seeds = fork(seeds, length, DRAFT_STREAM)
            logits = self.logits(hidden[start : start + self._chunk])
            owners = [(plan.requests[entry], 1) for entry in entries.tolist()]
            asked = distribution(
                kernels, sequences, logits, slots, positions, owners, plan.filtered
            )
            yield asked, seeds, positions, slots
