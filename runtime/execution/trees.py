"""This module chooses a draft tree's nodes, places their rows and accepts a leaf, on the device."""

import torch
from torch import Tensor

from runtime.execution.plan import DeviceStep
from runtime.execution.sequences import Rows, Sequences
from runtime.kernels.interface import Array, Batch, Distribution
from runtime.kernels.noise import gumbel
from runtime.limits import BLOCK_TOKENS, MAX_K
from runtime.models.transformer import Transformer
from runtime.proposers.branching import CONFIDENCE_TEMPERATURE, OPTIONS, UNDRAFTED, rank_nodes


def best_options(
    rows: Distribution, seeds: Tensor, positions: Tensor, sampled: bool
) -> tuple[Tensor, Tensor]:
    """Return the draft's log confidence in its best few tokens, and those tokens.

    Sampled requests rank them under the noise that they share with the target.
    """
    scores = rows.logits.float()
    if sampled:
        scores = scores + rows.temperature[:, None] * gumbel(seeds, positions, scores.shape[1])
        dropped = (rows.logits < rows.cutoff[:, None]) & (rows.temperature[:, None] > 0)
        scores = scores.masked_fill(dropped, -torch.inf)
    confidence, tokens = (scores / CONFIDENCE_TEMPERATURE).log_softmax(-1).topk(OPTIONS)
    return confidence.nan_to_num(-100).clamp(min=-100), tokens.int()


class Trees:
    """An entry's k nodes lie after its sequence's end: first the chain, and then the leaves.

    An entry that copies, or whose parameters need each row's own history, is a tree with no leaves.
    """

    def __init__(self, sequences: Sequences, target: Transformer, cache: Array) -> None:
        self._sequences, self._target, self._cache = sequences, target, cache
        slots = len(sequences.length)
        self._confidence = sequences.settings.new_zeros(slots, MAX_K, OPTIONS)
        self._options = sequences.tokens.new_zeros(slots, MAX_K, OPTIONS)
        # For each slot, the depth of the root, which is 0, and then of each node.
        self.depths = sequences.tokens.new_zeros(slots, MAX_K + 2)

    def offer(
        self, rows: Distribution, slots: Tensor, positions: Tensor, ahead: int, sampled: bool
    ) -> None:
        found = best_options(rows, self._sequences.seeds[slots], positions, sampled)
        self._confidence[:, ahead][slots], self._options[:, ahead][slots] = found

    def shape(self, step: DeviceStep) -> None:
        """Replace each branching entry's chain by its k likeliest nodes."""
        plan, passes, sequences = step.plan, len(step.shape.drafting), self._sequences
        nodes = torch.arange(step.shape.k, dtype=torch.int32, device=plan.k.device)
        self.depths[:, 1 : len(nodes) + 1] = nodes + 1
        if not passes:
            return
        nodes = nodes[: passes * OPTIONS]
        undrafted = (nodes[:passes] >= plan.depth[:, None])[:, :, None]
        confidence = self._confidence[plan.slot, :passes].masked_fill(undrafted, UNDRAFTED)
        left_out = rank_nodes(confidence) >= plan.k[:, None]
        leaf = torch.arange(passes * OPTIONS, device=nodes.device) % OPTIONS > 0
        order = (2 * left_out + leaf).argsort(stable=True)[:, : len(nodes)]
        branching, slots = plan.branches[:, None] > 0, plan.slot[:, None]
        places = sequences.length[slots] + nodes
        # The chain keeps the very tokens that the draft read, however `topk` broke a tie.
        self._options[slots, nodes[:passes], 0] = sequences.tokens[slots, places[:, :passes]]
        chosen = self._options[plan.slot, :passes].flatten(1).gather(1, order)
        sequences.tokens[slots, places] = chosen.where(branching, sequences.tokens[slots, places])
        self.depths[slots, nodes + 1] = (order // OPTIONS + 1).int().where(branching, nodes + 1)

    def place(self, step: DeviceStep, rows: Rows, batch: Batch) -> Batch:
        """Give each leaf the position of its depth, and mask all nodes but its ancestors."""
        node = (rows.offset - step.plan.rows[rows.entry] + 1).clamp(min=0) * rows.live
        skipped = node - self.depths[step.plan.slot[rows.entry], node]
        return batch._replace(
            positions=batch.positions - skipped, tree_mask=(1 << skipped.long()) - 1
        )

    def accept_leaf(
        self, step: DeviceStep, entries: slice, accepted: Tensor, drafts: Tensor, picks: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Extend the accepted path through a leaf, where the target picked one.

        This takes the chain's accepted counts, and grids of the nodes and of the target's picks. It
        returns the counts and picks of the whole path.
        """
        plan, column = step.plan, accepted[:, None]
        slots, nodes = plan.slot[entries], torch.arange(drafts.shape[1], device=drafts.device)
        hits = (drafts == picks.gather(1, column)) & (nodes < plan.k[entries, None])
        found, leaf = (hits & (self.depths[slots, 1 : len(nodes) + 1] == column + 1)).int().max(1)
        after = picks.gather(1, (leaf[:, None] + 1).clamp(max=len(nodes) - 1))

        # The leaf's KV moves to its place in the sequence. An entry with nothing to move repeats
        # another's move, since skipping it would need a count on the host.
        moved = torch.stack([leaf, accepted], 1) * found[:, None]
        moved = moved + (self._sequences.length[slots] * found)[:, None]
        blocks = plan.target_tables[entries].gather(1, moved // BLOCK_TOKENS)
        kv_slots = blocks * BLOCK_TOKENS + moved % BLOCK_TOKENS
        kv_slots = kv_slots.where(found[:, None] > 0, kv_slots[found.argmax(0, keepdim=True)])
        self._target.move(self._cache, kv_slots[:, 0], kv_slots[:, 1])
        return accepted + found, after.where(nodes == column + 1, picks)
