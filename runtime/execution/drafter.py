"""A draft model guesses in k passes, each of which feeds the next on the device."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from runtime.config import EngineConfig
from runtime.execution.beam import Beam, Nodes
from runtime.execution.plan import DeviceStep
from runtime.execution.sequences import Rows, Sequences, spread
from runtime.kernels.interface import Batch, Distribution
from runtime.kernels.noise import fork
from runtime.limits import MAX_K
from runtime.models.transformer import Transformer
from runtime.proposers.branching import WIDEST, stop_after, sure_passes
from runtime.sampling.adjust import distribution
from runtime.step import bucket

DRAFT_STREAM = 1


def fit_vocabulary(logits: Tensor, vocabulary: int) -> Tensor:
    """Pad or cut logits to `vocabulary`, since models may pad their embeddings differently."""
    missing = vocabulary - logits.shape[1]
    return functional.pad(logits, (0, missing), value=-torch.inf) if missing else logits


class ModelDrafter:
    def __init__(
        self,
        config: EngineConfig,
        model: Transformer,
        pool: Tensor,
        vocabulary: int,
        sequences: Sequences,
    ) -> None:
        self._branches = config.tree_depth > 0
        self._model, self._vocabulary, self._sequences = model, vocabulary, sequences
        self.cache, self._chunk = model.view_cache(pool), config.verify_chunk
        # The ratio test and block verification need the draft's distributions again. Its hidden
        # states are far smaller to keep than its logits. The last entry is for padding.
        self.independent = config.verification in ("ratio", "block")
        width = model.shape.width if self.independent else 0
        shape = bucket(config.max_batch) + 1, config.max_k + 1, width
        self.hidden = pool.new_zeros(shape, dtype=model.kernels.compute_dtype)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self._model.logits(hidden)
        if self.independent:  # a broken draft must still be a distribution, or it would bias
            logits = logits.nan_to_num(0, 0, 0)
        return fit_vocabulary(logits, self._vocabulary)

    def propose(self, step: DeviceStep) -> Nodes | None:
        """Catch up, and draft. Chains go after each sequence's end, and trees are returned."""
        plan, shape = step.plan, step.shape
        length = self._sequences.length[plan.slot]
        reading = spread(plan.draft_rows, shape.draft.rows)
        batch = self._batch(step, reading, length - plan.draft_uncomputed, shape.draft.longest)
        hidden = self._model.forward(batch, self.cache)
        if not shape.drafting:
            return None
        rows = spread(plan.depth > 0, shape.drafting[0])
        hidden = hidden[reading.starts[rows.entry + 1] - 1]
        if self._branches:
            return self._grow_trees(step, rows, hidden, length)
        for ahead, count in enumerate(shape.drafting):
            if ahead:
                rows = spread(plan.depth > ahead, count)
                batch = self._batch(step, rows, length + (ahead - 1), 1)
                hidden = self._model.forward(batch, self.cache)
            if self.independent:
                self.hidden[:, ahead][rows.entry.masked_fill(~rows.live, -1)] = hidden
            for asked, seeds, positions, slots in self._guesses(step, rows, hidden, ahead):
                picks = self._model.kernels.pick(asked, seeds, positions)
                self._sequences.tokens[slots, positions] = picks.clamp(min=0)
        return None

    def _grow_trees(self, step: DeviceStep, rows: Rows, hidden: Tensor, length: Tensor) -> Nodes:
        beam, kernels = Beam(step, self._sequences), self._model.kernels
        # A graph cannot stop early.
        sure = MAX_K if self._sequences.stream.padded else max(map(sure_passes, step.requests))
        for ahead, count in enumerate(step.shape.drafting):
            if ahead >= sure and not beam.promising:
                stop_after(step.requests, ahead)
                break
            if ahead:
                rows = spread((step.plan.depth > ahead) * beam.width, count)
                batch = self._batch(step, rows, length + (ahead - 1) * beam.width, WIDEST)
                hidden = self._model.forward(beam.place(rows, batch), self.cache)
            found = [
                kernels.best_options(asked, seeds, positions, step.shape.sampled)
                for asked, seeds, positions, _ in self._guesses(step, rows, hidden, ahead)
            ]
            beam.advance(rows, *map(torch.cat, zip(*found, strict=True)))
        return beam.likeliest(step.shape.k)

    def _batch(self, step: DeviceStep, rows: Rows, first: Tensor, longest: int) -> Batch:
        batch = self._sequences.batch(rows, step.plan.slot, first, step.plan.draft_tables, longest)
        if self._model.shape.vocabulary < self._vocabulary:
            batch.tokens.clamp_(max=self._model.shape.vocabulary - 1)
        return batch

    def _guesses(
        self, step: DeviceStep, rows: Rows, hidden: Tensor, ahead: int
    ) -> Iterator[tuple[Distribution, Tensor, Tensor, Tensor]]:
        """Yield the rows' distributions in chunks, with their seeds, positions and slots."""
        sequences, kernels = self._sequences, self._model.kernels
        owners = [
            (scheduled, 1)
            for scheduled in step.requests
            if scheduled.depth > ahead
            for _ in range(max(scheduled.width, 1) if ahead else 1)
        ]
        every_slot = step.plan.slot[rows.entry].masked_fill(~rows.live, sequences.padding_slot)
        for start in range(0, len(hidden), self._chunk):
            chunk = slice(start, start + self._chunk)
            slots = every_slot[chunk]
            length, seeds = sequences.length[slots], sequences.seeds[slots]
            positions = length + ahead
            if self.independent:
                seeds = fork(seeds, length, DRAFT_STREAM)
            logits = self.logits(hidden[chunk])
            asked = distribution(
                kernels, sequences, logits, slots, positions, owners[chunk], step.shape.filtered
            )
            yield asked, seeds, positions, slots
