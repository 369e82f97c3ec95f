"""A draft model guesses in k passes, each of which feeds the next on the device."""

import torch
from torch import Tensor
from torch.nn import functional

from runtime.config import EngineConfig
from runtime.execution.plan import DeviceStep
from runtime.execution.sequences import Rows, Sequences, spread
from runtime.execution.trees import Trees
from runtime.kernels.noise import fork
from runtime.models.transformer import Transformer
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
        trees: Trees | None,
    ) -> None:
        self._trees = trees
        self._model, self._vocabulary, self._sequences = model, vocabulary, sequences
        self._cache, self._chunk = model.view_cache(pool), config.verify_chunk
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

    def propose(self, step: DeviceStep) -> None:
        """Catch up, and write each entry's draft tokens after the end of its sequence."""
        plan, shape = step.plan, step.shape
        length = self._sequences.length[plan.slot]
        reading = spread(plan.draft_rows, shape.draft.rows)
        hidden = self._read(step, reading, length - plan.draft_uncomputed, shape.draft.longest)
        for ahead, count in enumerate(shape.drafting):
            rows = spread(plan.depth > ahead, count)
            if ahead:
                hidden = self._read(step, rows, length + (ahead - 1), 1)
            else:
                hidden = hidden[reading.starts[rows.entry + 1] - 1]
            if self.independent:
                self.hidden[:, ahead][rows.entry.masked_fill(~rows.live, -1)] = hidden
            self._pick(step, rows, hidden, ahead)

    def _read(self, step: DeviceStep, rows: Rows, first: Tensor, longest: int) -> Tensor:
        batch = self._sequences.batch(rows, step.plan.slot, first, step.plan.draft_tables, longest)
        if self._model.shape.vocabulary < self._vocabulary:
            batch.tokens.clamp_(max=self._model.shape.vocabulary - 1)
        return self._model.forward(batch, self._cache)

    def _pick(self, step: DeviceStep, rows: Rows, hidden: Tensor, ahead: int) -> None:
        sequences, kernels = self._sequences, self._model.kernels
        owners = [(scheduled, 1) for scheduled in step.requests if scheduled.depth > ahead]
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
            sequences.tokens[slots, positions] = kernels.pick(asked, seeds, positions).clamp(min=0)
            if self._trees:
                self._trees.offer(asked, slots, positions, ahead, step.shape.sampled)
