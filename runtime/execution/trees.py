"""This module lays draft trees out for the target, and accepts a path of each, on the device."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from runtime.execution.beam import Nodes
from runtime.execution.plan import Plan, Rows
from runtime.execution.pools import Pool
from runtime.execution.sequences import Sequences
from runtime.kernels.interface import Batch
from runtime.limits import BLOCK_TOKENS, MAX_K


class Trees:
    """An entry's k nodes lie after its sequence's end, with every parent before its children.

    An entry that copies, or whose parameters need each row's own history, has a chain.
    """

    def __init__(self, sequences: Sequences, target: Pool, draft: Pool) -> None:
        self._sequences, self._target, self._draft = sequences, target, draft
        self._upload = sequences.stream.upload
        slots, device = len(sequences.length), sequences.length.device
        self._nodes = nodes = torch.arange(MAX_K, device=device)
        self._chain = nodes < nodes[:, None]
        self._mask_bits = (1 << (nodes[:, None] - nodes - 1).clamp(min=0)) * self._chain
        self._ancestors = self._chain.repeat(slots, 1, 1)
        self._draft_places = nodes.repeat(slots, 1)
        # For each slot, these two have a value for the root, which is 0, and then for each node.
        self.depths = sequences.tokens.new_zeros(slots, MAX_K + 1)
        self._tree_masks = nodes.new_zeros(slots, MAX_K + 1)

    def plant(self, plan: Plan, drafted: Nodes | None) -> None:
        """Set the step's trees. An entry that the draft model did not serve has a chain."""
        k, sequences, slots = plan.largest_k, self._sequences, self._upload(plan.slot)
        ancestors = self._chain[:k, :k].expand(len(slots), k, k)
        if drafted:
            served = plan.depth[:, None] > 0
            ancestors = drafted.ancestors.where(self._upload(served[:, None]), ancestors)
            owner = self._upload(np.where(served, plan.slot[:, None], sequences.spare_slot))
            sequences.tokens[owner, sequences.length[owner] + self._nodes[:k]] = drafted.tokens
            self._draft_places[slots, :k] = drafted.draft_places
        self._ancestors[slots, :k, :k] = ancestors
        self.depths[slots, 1 : k + 1] = ancestors.sum(2, dtype=torch.int32) + 1
        self._tree_masks[slots, 1 : k + 1] = (self._mask_bits[:k, :k] * ~ancestors).sum(2)

    def place(self, plan: Plan, rows: Rows, batch: Batch) -> Batch:
        """Give each node the position of its depth, and mask all nodes but its ancestors."""
        nodes = np.maximum(rows.offset - plan.rows[rows.entry] + 1, 0)
        at = self._upload(plan.slot[rows.entry]), self._upload(nodes)
        positions = batch.positions - self._upload(nodes.astype(np.int32)) + self.depths[at]
        return batch._replace(positions=positions, tree_mask=self._tree_masks[at])

    def accept(
        self, plan: Plan, entries: slice, drafts: Tensor, picks: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Follow the target's picks down each tree, and move that path's KV into the sequence.

        `drafts` has a column for each node, and `picks` one for the root and then for each node.
        Return each path's length, and the picks along it.
        """
        k, upload = plan.largest_k, self._upload
        slots, nodes = upload(plan.slot[entries]), self._nodes[:k]
        ancestors = self._ancestors[slots, :k, :k]
        parent_rows = (ancestors * (nodes + 1)).amax(2)
        absent = upload(np.arange(k) >= plan.k[entries, None])
        missed = (drafts[:, :k] != picks.gather(1, parent_rows)) | absent
        off_path = missed | (ancestors & missed[:, None]).any(2)
        accepted, path = k - off_path.sum(1), off_path.int().argsort(dim=1, stable=True)

        length, count = self._sequences.length[slots][:, None], accepted[:, None]
        deepest = np.where(plan.width > 0, plan.depth, 0)[entries].max()  # A chain lies in place.
        if deepest:
            moved = path[:, :deepest]
            self._move(self._target, entries, length, moved, nodes[:deepest] < count)
        if deepest > 1 and (wide := plan.width[entries, None] > 1).any():
            # The draft reads the path's last node again, so it needs the KV of only those above.
            held = (nodes[:deepest] < count - 1) & upload(wide)
            places = self._draft_places[slots].gather(1, moved)
            self._move(self._draft, entries, length, places, held)
        return accepted, picks.gather(1, functional.pad(path + 1, (1, 0)))

    def _move(
        self, pool: Pool, entries: slice, length: Tensor, places: Tensor, due: Tensor
    ) -> None:
        """Move the KV at `places` past each sequence's end to the first places there, if `due`."""
        tables = pool.tables[entries]
        positions = (
            torch.stack([places, self._nodes[: due.shape[1]].expand_as(due)]) + length
        ) * due
        blocks = tables.expand(2, -1, -1).gather(2, positions // BLOCK_TOKENS)
        kv_slots = blocks * BLOCK_TOKENS + positions % BLOCK_TOKENS
        # Skipping a move would need a count on the host. It copies a slot that no move changes onto
        # itself instead: that of the first token of an entry that moves.
        unchanged = tables[due.sum(1).argmax(0, keepdim=True), 0] * BLOCK_TOKENS
        pool.move(*kv_slots.where(due, unchanged).flatten(1))
