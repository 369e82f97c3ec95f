"""A beam search over the draft's passes finds the likeliest nodes of each entry's tree."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from runtime.execution.plan import Plan, Rows
from runtime.execution.sequences import Sequences
from runtime.kernels.interface import Batch
from runtime.proposers.branching import OPTIONS, UNDRAFTED, WIDEST, WORTH_A_PASS

_LANES = np.arange(WIDEST)


class Nodes(NamedTuple):
    """These are each entry's nodes, [entries, nodes], with every parent before its children."""

    tokens: Tensor
    ancestors: Tensor  # [entries, nodes, nodes]: whether the second node is above the first
    draft_places: Tensor  # how far past the sequence's end the draft holds the node's KV


class Beam:
    """The nodes that the draft reads lie after the sequence's end, depth by depth.

    An entry of width 0 has one option at each depth, and so becomes a chain.
    """

    def __init__(self, plan: Plan, sequences: Sequences) -> None:
        self._plan, self._sequences, self.width = plan, sequences, np.maximum(plan.width, 1)
        self._upload = upload = sequences.stream.upload
        self._length = sequences.length[upload(plan.slot)][:, None]
        self._barred = (np.arange(OPTIONS) > 0) & (plan.width == 0)[:, None, None]
        self._unused = upload(self.width[:, None] <= _LANES)
        # These describe the nodes in the beam, which is the root at first.
        zeros = np.zeros((len(plan.slot), WIDEST), np.int64)
        self._chance, self._place = upload(zeros.astype(np.float32)), upload(zeros - 1)
        self._tree_mask = upload(zeros)
        self._path = upload(zeros)  # a bit for each place from the root to the node
        # These have an item for each pass.
        self._chances: list[Tensor] = []
        self._tokens: list[Tensor] = []
        self._paths: list[Tensor] = []
        self._places: list[Tensor] = []

    @property
    def promising(self) -> bool:
        """This reads a value on the host."""
        return bool(self._chance.exp().sum(1).max() >= WORTH_A_PASS)

    def place(self, rows: Rows, batch: Batch) -> Batch:
        """Give the beam's nodes the position of their depth, and mask all but their ancestors."""
        entry = self._upload(rows.entry)
        positions = self._length[entry, 0] + (len(self._chances) - 1)
        tree_mask = self._tree_mask[entry, self._upload(rows.offset)]
        return batch._replace(positions=positions, tree_mask=tree_mask)

    def advance(self, rows: Rows, confidence: Tensor, options: Tensor) -> None:
        """Take the children of the beam's nodes, [rows, OPTIONS], and move on to the likeliest."""
        plan, sequences, upload = self._plan, self._sequences, self._upload
        ahead = len(self._chances)
        row = upload(np.minimum(rows.starts[:-1, None] + _LANES, len(options) - 1))
        absent = upload((rows.counts[:, None] <= _LANES)[:, :, None] | self._barred)
        chances = confidence[row].masked_fill_(absent, UNDRAFTED) + self._chance[:, :, None]
        chances, tokens = chances.flatten(1), options[row].flatten(1)
        self._chance, best = (x[:, :WIDEST] for x in chances.sort(descending=True, stable=True))
        self._chance = self._chance.masked_fill(self._unused, UNDRAFTED)

        parent, places = best // OPTIONS, ahead * self.width[:, None] + _LANES
        place, read = upload(places), np.where(self.width[:, None] > _LANES, places, -1)
        gap = place - self._place.gather(1, parent)
        self._chances.append(chances)
        self._tokens.append(tokens)
        self._paths.append(self._path)
        unread = torch.full_like(chances, -1, dtype=torch.int64)
        self._places.append(unread.scatter_(1, best, upload(read)))
        self._tree_mask = self._tree_mask.gather(1, parent) << gap | (1 << gap - 1) - 1
        self._place, self._path = place, self._path.gather(1, parent) | upload(1 << places)
        slots = upload(np.where(plan.depth > ahead, plan.slot, sequences.spare_slot)[:, None])
        sequences.tokens[slots, self._length + place] = tokens.gather(1, best)

    def likeliest(self, count: int) -> Nodes:
        """Return `count` nodes for each entry. Past the nodes that it has, they mean nothing."""
        order = torch.cat(self._chances, 1).argsort(dim=1, descending=True, stable=True)
        order = order[:, self._upload(np.minimum(np.arange(count), order.shape[1] - 1))]
        places = torch.cat(self._places, 1).gather(1, order)
        above = torch.cat(self._paths, 1).gather(1, order // OPTIONS)
        ancestors = (above[:, :, None] >> places.clamp(min=0)[:, None] & 1) * (places >= 0)[:, None]
        return Nodes(torch.cat(self._tokens, 1).gather(1, order), ancestors.bool(), places)
