"""The verifier turns the target's hidden states into accepted tokens, chunk by chunk."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from runtime.config import EngineConfig
from runtime.execution.drafter import ModelDrafter
from runtime.execution.plan import DeviceStep, Plan
from runtime.execution.sequences import Rows, Sequences, spread
from runtime.execution.trees import Trees
from runtime.kernels.interface import Distribution
from runtime.kernels.noise import fork, uniform
from runtime.limits import MAX_K
from runtime.models.transformer import Transformer
from runtime.sampling import methods
from runtime.sampling.adjust import distribution, owned_rows
from runtime.sampling.report import report
from runtime.step import ScheduledRequest, VerifyChunk, bucket

_ACCEPT_STREAM = 2


class _Layout(NamedTuple):
    """This lays out a chunk's logit rows: k + 1 for each entry that picks a token."""

    rows: Rows
    grid: Tensor  # [entries, largest k + 1]: the row of each entry's every position
    k: Tensor  # [entries]
    slots: Tensor  # [rows]
    positions: Tensor  # [rows], of the token that each row predicts
    owners: list[tuple[ScheduledRequest, int]]


def _picks(plan: Plan) -> Tensor:
    return (plan.rows == plan.uncomputed) & (plan.rows > 0)


def _first_rows(plan: Plan) -> Tensor:
    return (plan.rows + plan.k).cumsum(0) - plan.k - 1


def _sources(first_rows: Tensor, chunk: VerifyChunk, rows: Rows) -> Tensor:
    """Return where each of a chunk's logit rows lies among the step's rows."""
    return (first_rows[chunk.first : chunk.stop][rows.entry] + rows.offset) * rows.live


class Verifier:
    def __init__(
        self,
        config: EngineConfig,
        target: Transformer,
        draft: ModelDrafter | None,
        sequences: Sequences,
        trees: Trees | None,
    ) -> None:
        self._trees = trees
        self._method, self._target, self._draft = config.verification, target, draft
        self._kernels, self._sequences = target.kernels, sequences
        # For each entry: how many draft tokens were accepted, then the tokens to emit.
        self.result = sequences.tokens.new_zeros(bucket(config.max_batch), MAX_K + 2)
        rates = pairwise([1, *config.synthetic_acceptance, *[0] * (MAX_K + 1)])
        chances = [rate / before if before else 0.0 for before, rate in rates]
        self._synthetic_chances = torch.tensor(chances, device=self.result.device)

    def verify(self, step: DeviceStep, hidden: Tensor, reports: dict[int, list[Tensor]]) -> None:
        """Fill `result` and `reports`, and extend the sequences on the device."""
        plan = step.plan
        picks, first_rows = _picks(plan), _first_rows(plan)
        for chunk in step.shape.chunks:
            entries = slice(chunk.first, chunk.stop)
            layout = self._lay_out(step, chunk, picks[entries])
            logits = self._target.logits(hidden[_sources(first_rows, chunk, layout.rows)])
            target = self._distribution(step, layout, logits)
            accepted, emitted = self._decide(step, chunk, layout, target)
            self._commit(plan.slot[entries], picks[entries], accepted, emitted)
            self.result[entries, 0] = accepted
            self.result[entries, 1 : step.shape.k + 2] = emitted
            for index, (scheduled, owned) in enumerate(owned_rows(layout.owners)):
                if scheduled.request.params.reports:
                    theirs = Distribution(*(part[owned] for part in target))
                    tokens = emitted[index, : scheduled.k + 1]
                    reports[chunk.first + index] = report(scheduled, logits[owned], theirs, tokens)

    def sampled_rows(self, step: DeviceStep) -> list[Tensor]:
        """Return the rows that `verify` will take logits of, chunk by chunk."""
        counts, first_rows = (step.plan.k + 1) * _picks(step.plan), _first_rows(step.plan)
        return [
            _sources(first_rows, chunk, spread(counts[chunk.first : chunk.stop], chunk.rows))
            for chunk in step.shape.chunks
        ]

    def _lay_out(self, step: DeviceStep, chunk: VerifyChunk, picks: Tensor) -> _Layout:
        entries = slice(chunk.first, chunk.stop)
        k = step.plan.k[entries]
        rows = spread((k + 1) * picks, chunk.rows)
        columns = torch.arange(step.shape.k + 1, device=k.device)
        grid = (rows.starts[:-1, None] + columns).clamp(max=chunk.rows - 1)
        slots = step.plan.slot[entries][rows.entry]
        owners = [
            (scheduled, scheduled.k + 1)
            for scheduled in step.requests[entries]
            if scheduled.rows == scheduled.uncomputed
        ]
        depth = self._trees.depths[slots, rows.offset] if self._trees else rows.offset
        return _Layout(rows, grid, k, slots, self._sequences.length[slots] + depth, owners)

    def _distribution(self, step: DeviceStep, layout: _Layout, logits: Tensor) -> Distribution:
        where = layout.slots, layout.positions, layout.owners
        return distribution(self._kernels, self._sequences, logits, *where, step.shape.filtered)

    def _decide(
        self, step: DeviceStep, chunk: VerifyChunk, layout: _Layout, target: Distribution
    ) -> tuple[Tensor, Tensor]:
        """Return each entry's accepted count, and a grid of those tokens and the next one."""
        sequences, (rows, grid, k, slots, positions, _) = self._sequences, layout
        entries = slice(chunk.first, chunk.stop)
        drafts = sequences.tokens[slots, sequences.length[slots] + rows.offset]
        picks = self._kernels.pick(target, sequences.seeds[slots], positions)
        drafts, picks = drafts[grid], picks[grid]
        if self._trees and step.shape.k:
            return self._trees.accept(step, entries, drafts, picks)
        # Accept-if-equal: the rule for coupled sampling, for greedy requests and for lookups.
        accepted = methods.leading_run(picks == drafts, k)
        columns = torch.arange(grid.shape[1], device=grid.device)
        if self._method == "synthetic":
            chances = self._synthetic_chances[: grid.shape[1]]
            accepted = methods.leading_run(self._uniforms(layout) < chances, k)
        elif self._draft and self._draft.independent and step.shape.sampled and step.shape.k:
            hidden = self._draft.hidden[chunk.first + rows.entry, rows.offset]
            draft = self._distribution(step, layout, self._draft.logits(hidden))
            tested, resampled = self._test_independent(layout, target, draft)
            applies = (target.temperature[grid[:, 0]] > 0) & (step.plan.depth[entries] > 0)
            accepted = tested.where(applies, accepted)
            picks = resampled[grid].where(applies[:, None], picks)
        return accepted, drafts.where(columns < accepted[:, None], picks)

    def _test_independent(
        self, layout: _Layout, target: Distribution, draft: Distribution
    ) -> tuple[Tensor, Tensor]:
        """Apply the ratio test or block verification.

        Return the accepted counts, and the token that each row would put in place of a rejected
        one.
        """
        kernels, (rows, grid, k, slots, positions, _) = self._kernels, layout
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
        offsets = [
            log_weights[rows.entry, rows.offset] - target_mass,
            (-draft_mass).masked_fill(rows.offset == k[rows.entry], -torch.inf),  # no draft there
        ]
        resampled, residual_mass = kernels.pick_residual(
            target, draft, torch.stack(offsets, 1), self._sequences.seeds[slots], positions
        )
        uniforms = self._uniforms(layout)
        if block:
            return methods.block_test(log_weights, residual_mass[grid], uniforms, k), resampled
        return methods.ratio_test(log_ratios, uniforms, k), resampled

    def _uniforms(self, layout: _Layout) -> Tensor:
        sequences = self._sequences
        seeds = fork(sequences.seeds[layout.slots], sequences.length[layout.slots], _ACCEPT_STREAM)
        return uniform(seeds, layout.positions, 1)[:, 0][layout.grid]

    def _commit(self, slots: Tensor, picks: Tensor, accepted: Tensor, emitted: Tensor) -> None:
        sequences = self._sequences
        length = sequences.length[slots]
        columns = torch.arange(emitted.shape[1], device=slots.device)
        sequences.tokens[slots[:, None], length[:, None] + columns] = emitted.clamp(min=0)
        sequences.length[slots] = length + ((accepted + 1) * picks).int()
