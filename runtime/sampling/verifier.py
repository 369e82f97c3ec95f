"""The verifier turns the target's hidden states into accepted tokens, chunk by chunk."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from runtime.config import EngineConfig
from runtime.execution.drafter import ModelDrafter
from runtime.execution.plan import Plan, Rows
from runtime.execution.sequences import Sequences
from runtime.execution.trees import Trees
from runtime.kernels.interface import Distribution
from runtime.kernels.noise import fork, uniform
from runtime.limits import MAX_K
from runtime.models.transformer import Transformer
from runtime.sampling import methods
from runtime.sampling.adjust import distribution, owned_rows
from runtime.sampling.report import report
from runtime.step import ScheduledRequest, verify_chunks

_ACCEPT_STREAM = 2


class Layout(NamedTuple):
    """This lays out the logit rows of one pass over the head: k + 1 for each of its entries."""

    entries: slice
    rows: Rows
    sources: Tensor  # [rows]: where each lies among the step's rows
    grid: Tensor  # [entries, largest k + 1]: the row of each entry's every position
    k: Tensor  # [entries]
    slots: Tensor  # [rows]
    offset: Tensor  # [rows], within the entry
    owners: list[tuple[ScheduledRequest, int]]


class Verifier:
    def __init__(
        self,
        config: EngineConfig,
        target: Transformer,
        draft: ModelDrafter | None,
        sequences: Sequences,
        trees: Trees | None,
    ) -> None:
        self._trees, self._upload, self._limit = trees, sequences.stream.upload, config.verify_chunk
        self._method, self._target, self._draft = config.verification, target, draft
        self._kernels, self._sequences = target.kernels, sequences
        rates = pairwise([1, *config.synthetic_acceptance, *[0] * (MAX_K + 1)])
        chances = [rate / before if before else 0.0 for before, rate in rates]
        self._synthetic_chances = torch.tensor(chances, device=sequences.length.device)

    def lay_out(self, plan: Plan) -> list[Layout]:
        first_rows, chunks = (plan.rows + plan.k).cumsum() - plan.k - 1, []
        for first, stop, count in verify_chunks(plan.k[: plan.picking].tolist(), self._limit):
            k = plan.k[first:stop]
            rows = Rows.of(k + 1)
            sources = first_rows[first + rows.entry] + rows.offset
            grid = np.minimum(rows.starts[:-1, None] + np.arange(plan.largest_k + 1), count - 1)
            arrays = sources, grid, k, plan.slot[first + rows.entry], rows.offset
            owners = [(scheduled, scheduled.k + 1) for scheduled in plan.requests[first:stop]]
            chunks.append(
                Layout._make([slice(first, stop), rows, *map(self._upload, arrays), owners])
            )
        return chunks

    def verify(
        self, plan: Plan, chunks: list[Layout], hidden: Tensor, reports: dict[int, list[Tensor]]
    ) -> list[Tensor]:
        """Fill `reports`, and extend the sequences on the device.

        Each chunk's result has a row for each entry: how many draft tokens were accepted, and then
        the tokens to emit.
        """
        results = []
        for chunk in chunks:
            logits = self._target.logits(hidden[chunk.sources])
            length = self._sequences.length[chunk.slots]
            depth = self._trees.depths[chunk.slots, chunk.offset] if self._trees else chunk.offset
            positions = (length + depth).int()  # of the token that each row predicts
            target = self._distribution(plan, chunk, logits, positions)
            accepted, emitted = self._decide(plan, chunk, target, length, positions)
            self._commit(self._upload(plan.slot[chunk.entries]), accepted, emitted)
            results.append(torch.cat([accepted[:, None], emitted], 1))
            for index, (scheduled, owned) in enumerate(owned_rows(chunk.owners)):
                if scheduled.request.params.reports:
                    theirs = Distribution(*(part[owned] for part in target))
                    tokens, entry = emitted[index, : scheduled.k + 1], chunk.entries.start + index
                    reports[entry] = report(scheduled, logits[owned], theirs, tokens)
        return results

    def _distribution(
        self, plan: Plan, chunk: Layout, logits: Tensor, positions: Tensor
    ) -> Distribution:
        where = chunk.slots, positions, chunk.owners
        return distribution(self._kernels, self._sequences, logits, *where, plan.filtered)

    def _decide(
        self, plan: Plan, chunk: Layout, target: Distribution, length: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each entry's accepted count, and a grid of those tokens and the next one."""
        sequences, (entries, rows, _, grid, k, slots, offset, _) = self._sequences, chunk
        picks = self._kernels.pick(target, sequences.seeds[slots], positions)
        if not plan.largest_k:
            return self._upload(np.zeros(len(picks), np.int32)), picks[:, None]
        drafts, picks = sequences.tokens[slots, length + offset][grid], picks[grid]
        if self._trees:
            return self._trees.accept(plan, entries, drafts, picks)
        # Accept-if-equal: the rule for coupled sampling, for greedy requests and for lookups.
        accepted = methods.leading_run(picks == drafts, k)
        if self._method == "synthetic":
            chances = self._synthetic_chances[: grid.shape[1]]
            accepted = methods.leading_run(self._uniforms(chunk, positions) < chances, k)
        elif self._draft and self._draft.independent and plan.sampled:
            hidden = self._draft.hidden[self._upload(entries.start + rows.entry), offset]
            draft = self._distribution(plan, chunk, self._draft.logits(hidden), positions)
            tested, resampled = self._test_independent(chunk, positions, target, draft)
            applies = (target.temperature[grid[:, 0]] > 0) & self._upload(plan.depth[entries] > 0)
            accepted = tested.where(applies, accepted)
            picks = resampled[grid].where(applies[:, None], picks)
        else:
            return accepted, picks
        columns = self._upload(np.arange(grid.shape[1]))
        return accepted, drafts.where(columns < accepted[:, None], picks)

    def _test_independent(
        self, chunk: Layout, positions: Tensor, target: Distribution, draft: Distribution
    ) -> tuple[Tensor, Tensor]:
        """Apply the ratio test or block verification.

        Return the accepted counts, and the token that each row would put in place of a rejected
        one.
        """
        kernels, (_, rows, _, grid, k, slots, offset, _) = self._kernels, chunk
        drafts = self._sequences.tokens[slots, positions]
        temperature = target.temperature.masked_fill(target.temperature == 0, 1)
        target, draft = (side._replace(temperature=temperature) for side in (target, draft))
        target_mass, draft_mass = kernels.log_mass(target), kernels.log_mass(draft)

        def log_prob(side: Distribution, mass: Tensor) -> Tensor:
            logit = side.logits.gather(1, drafts.long()[:, None])[:, 0].float()
            return (logit / temperature - mass).masked_fill(logit < side.cutoff, -torch.inf)

        log_ratios = log_prob(target, target_mass) - log_prob(draft, draft_mass).clamp(min=-80)
        log_ratios = log_ratios[grid]
        block = self._method == "block"
        log_weights = (
            methods.block_log_weights(log_ratios) if block else torch.zeros_like(log_ratios)
        )
        undrafted = self._upload(rows.offset == rows.counts[rows.entry] - 1)
        offsets = [
            log_weights[self._upload(rows.entry), offset] - target_mass,
            (-draft_mass).masked_fill(undrafted, -torch.inf),
        ]
        resampled, residual_mass = kernels.pick_residual(
            target, draft, torch.stack(offsets, 1), self._sequences.seeds[slots], positions
        )
        uniforms = self._uniforms(chunk, positions)
        if block:
            return methods.block_test(log_weights, residual_mass[grid], uniforms, k), resampled
        return methods.ratio_test(log_ratios, uniforms, k), resampled

    def _uniforms(self, chunk: Layout, positions: Tensor) -> Tensor:
        sequences = self._sequences
        seeds = fork(sequences.seeds[chunk.slots], sequences.length[chunk.slots], _ACCEPT_STREAM)
        return uniform(seeds, positions, 1)[:, 0][chunk.grid]

    def _commit(self, slots: Tensor, accepted: Tensor, emitted: Tensor) -> None:
        sequences = self._sequences
        length = sequences.length[slots]
        columns = length[:, None] + self._upload(np.arange(emitted.shape[1]))
        sequences.tokens[slots[:, None], columns] = emitted.clamp(min=0)
        sequences.length[slots] = length.add_(accepted + 1)
