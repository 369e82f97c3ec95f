"""A beam search over the draft's passes finds the likeliest nodes of each entry's tree."""

from typing import NamedTuple

import torch
from torch import Tensor

from runtime.execution.plan import DeviceStep
from runtime.execution.sequences import Rows, Sequences
from runtime.kernels.interface import Batch
from runtime.proposers.branching import OPTIONS, UNDRAFTED, WIDEST, WORTH_A_PASS


class Nodes(NamedTuple):
    """These are each entry's nodes, [entries, nodes], with every parent before its children."""

    tokens: Tensor
    ancestors: Tensor  # [entries, nodes, nodes]: whether the second node is above the first
    draft_places: Tensor  # how far past the sequence's end the draft holds the node's KV


class Beam:
    """The nodes that the draft reads lie after the sequence's end, depth by depth.

    An entry of width 0 has one option at each depth, and so becomes a chain.
    """

    def __init__(self, step: DeviceStep, sequences: Sequences) -> None:
        plan, device = step.plan, step.plan.slot.device
        self._plan, self._sequences, self.width = plan, sequences, plan.width.clamp(min=1)
        self._lanes = torch.arange(WIDEST, device=device)
        self._length, self._width = sequences.length[plan.slot][:, None], self.width[:, None]
        runner_up = torch.arange(OPTIONS, device=device) > 0
        self._barred = (runner_up & (plan.width == 0)[:, None, None]) * UNDRAFTED
        # These describe the nodes in the beam, which is the root at first.
        self._chance = torch.zeros(len(plan.slot), WIDEST, device=device)
        self._place = torch.full_like(self._chance, -1, dtype=torch.int64)
        self._tree_mask = torch.zeros_like(self._place)
        self._path = torch.zeros_like(self._place)  # a bit for each place from the root to the node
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
        positions = (self._length[rows.entry, 0] + (len(self._chances) - 1)) * rows.live
        tree_mask = self._tree_mask[rows.entry, rows.offset]
        return batch._replace(positions=positions, tree_mask=tree_mask)

    def advance(self, rows: Rows, confidence: Tensor, options: Tensor) -> None:
        """Take the children of the beam's nodes, [rows, OPTIONS], and move on to the likeliest."""
        plan, sequences, ahead = self._plan, self._sequences, len(self._chances)
        row = (rows.starts[:-1, None] + self._lanes).clamp(max=len(options) - 1)
        absent = (self._lanes >= rows.starts.diff()[:, None])[:, :, None]
        chances = confidence[row].masked_fill(absent, UNDRAFTED) + self._barred
        chances, tokens = (chances + self._chance[:, :, None]).flatten(1), options[row].flatten(1)
        self._chance, best = (x[:, :WIDEST] for x in chances.sort(descending=True, stable=True))
        unused = self._lanes >= self._width
        self._chance = self._chance.masked_fill(unused, UNDRAFTED)

        parent, place = best // OPTIONS, ahead * self._width + self._lanes
        gap = place - self._place.gather(1, parent)
        self._chances.append(chances)
        self._tokens.append(tokens)
        self._paths.append(self._path)
        unread = torch.full_like(chances, -1, dtype=torch.int64)
        self._places.append(unread.scatter_(1, best, place.masked_fill(unused, -1)))
        self._tree_mask = self._tree_mask.gather(1, parent) << gap | (1 << gap - 1) - 1
        self._place, self._path = place, self._path.gather(1, parent) | 1 << place
        slots = plan.slot.masked_fill(plan.depth <= ahead, sequences.padding_slot)
        sequences.tokens[slots[:, None], self._length + place] = tokens.gather(1, best)

    def likeliest(self, count: int) -> Nodes:
        """Return `count` nodes for each entry. Past the nodes that it has, they mean nothing."""
        order = torch.cat(self._chances, 1).argsort(dim=1, descending=True, stable=True)
        order = order[:, torch.arange(count, device=order.device).clamp(max=order.shape[1] - 1)]
        places = torch.cat(self._places, 1).gather(1, order)
        above = torch.cat(self._paths, 1).gather(1, order // OPTIONS)
        ancestors = (above[:, :, None] >> places.clamp(min=0)[:, None] & 1) * (places >= 0)[:, None]
        return Nodes(torch.cat(self._tokens, 1).gather(1, order), ancestors.bool(), places)
