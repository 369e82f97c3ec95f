"""This module lays draft trees out for the target, and accepts a path of each, on the device."""

import torch
from torch import Tensor
from torch.nn import functional

from runtime.execution.beam import Nodes
from runtime.execution.plan import DeviceStep
from runtime.execution.sequences import Rows, Sequences
from runtime.kernels.interface import Array, Batch
from runtime.limits import BLOCK_TOKENS, MAX_K
from runtime.models.transformer import Transformer

Pool = tuple[Transformer, Array]  # a model and its KV cache


class Trees:
    """An entry's k nodes lie after its sequence's end, with every parent before its children.

    An entry that copies, or whose parameters need each row's own history, has a chain.
    """

    def __init__(self, sequences: Sequences, target: Pool, draft: Pool) -> None:
        self._sequences, self._target, self._draft = sequences, target, draft
        slots, device = len(sequences.length), sequences.length.device
        self._nodes = nodes = torch.arange(MAX_K, device=device)
        self._chain = nodes < nodes[:, None]
        self._mask_bits = (1 << (nodes[:, None] - nodes - 1).clamp(min=0)) * self._chain
        self._ancestors = self._chain.repeat(slots, 1, 1)
        self._draft_places = nodes.repeat(slots, 1)
        # For each slot, these two have a value for the root, which is 0, and then for each node.
        self.depths = sequences.tokens.new_zeros(slots, MAX_K + 1)
        self._tree_masks = nodes.new_zeros(slots, MAX_K + 1)

    def plant(self, step: DeviceStep, drafted: Nodes | None) -> None:
        """Set the step's trees. An entry that the draft model did not serve has a chain."""
        plan, k, sequences = step.plan, step.shape.k, self._sequences
        ancestors = self._chain[:k, :k].expand(len(plan.slot), k, k)
        if drafted:
            served = plan.depth > 0
            ancestors = drafted.ancestors.where(served[:, None, None], ancestors)
            slots = plan.slot.masked_fill(~served, sequences.padding_slot)[:, None]
            sequences.tokens[slots, sequences.length[slots] + self._nodes[:k]] = drafted.tokens
            self._draft_places[plan.slot, :k] = drafted.draft_places
        self._ancestors[plan.slot, :k, :k] = ancestors
        self.depths[plan.slot, 1 : k + 1] = ancestors.sum(2, dtype=torch.int32) + 1
        self._tree_masks[plan.slot, 1 : k + 1] = (self._mask_bits[:k, :k] * ~ancestors).sum(2)

    def place(self, step: DeviceStep, rows: Rows, batch: Batch) -> Batch:
        """Give each node the position of its depth, and mask all nodes but its ancestors."""
        node = (rows.offset - step.plan.rows[rows.entry] + 1).clamp(min=0) * rows.live
        slots = step.plan.slot[rows.entry]
        positions = batch.positions - node + self.depths[slots, node]
        return batch._replace(positions=positions, tree_mask=self._tree_masks[slots, node])

    def accept(
        self, step: DeviceStep, entries: slice, drafts: Tensor, picks: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Follow the target's picks down each tree, and move that path's KV into the sequence.

        `drafts` has a column for each node, and `picks` one for the root and then for each node.
        Return each path's length, and the picks along it.
        """
        plan, k = step.plan, step.shape.k
        slots, nodes = plan.slot[entries], self._nodes[:k]
        ancestors = self._ancestors[slots, :k, :k]
        parent_rows = (ancestors * (nodes + 1)).amax(2)
        missed = (drafts[:, :k] != picks.gather(1, parent_rows)) | (nodes >= plan.k[entries, None])
        off_path = missed | (ancestors & missed[:, None]).any(2)
        accepted, path = k - off_path.sum(1), off_path.int().argsort(dim=1, stable=True)

        length, count = self._sequences.length[slots][:, None], accepted[:, None]
        self._move(self._target, plan.target_tables[entries], length, path, nodes < count)
        # The draft reads the path's last node again, so it needs the KV of only those above.
        held = (nodes < count - 1) & (plan.width[entries, None] > 1)
        places = self._draft_places[slots].gather(1, path)
        self._move(self._draft, plan.draft_tables[entries], length, places, held)
        return accepted, picks.gather(1, functional.pad(path + 1, (1, 0)))

    def _move(
        self, pool: Pool, tables: Tensor, length: Tensor, places: Tensor, due: Tensor
    ) -> None:
        """Move the KV at `places` past each sequence's end to the first places there, if `due`."""
        model, cache = pool
        positions = (
            torch.stack([places, self._nodes[: due.shape[1]].expand_as(due)]) + length
        ) * due
        blocks = tables.expand(2, -1, -1).gather(2, positions // BLOCK_TOKENS)
        kv_slots = blocks * BLOCK_TOKENS + positions % BLOCK_TOKENS
        # Skipping a move would need a count on the host. It copies a slot that no move changes onto
        # itself instead: that of the first token of an entry that moves.
        unchanged = tables[due.sum(1).argmax(0, keepdim=True), 0] * BLOCK_TOKENS
        model.move(cache, *kv_slots.where(due, unchanged).flatten(1))
