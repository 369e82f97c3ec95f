"""A shard runs one rank's part of the target, and sums its results with the other ranks'."""

import os
import socket
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed

from runtime.kernels.interface import Array, Kernels
from runtime.models.architecture import Architecture, Partition
from runtime.models.transformer import Transformer, run_layers
from runtime.models.weights import TensorReader

# Only a rank that hangs takes this long to notice. One that dies is noticed at once.
_TIMEOUT = timedelta(minutes=10)
_LOOPBACK_INDEX = 1


class Shard(Transformer):
    """Attention is split by heads, the MLP by its width, and the embedding and head by tokens."""

    def __init__(
        self, shape: Architecture, kernels: Kernels, read: TensorReader, partition: Partition
    ) -> None:
        super().__init__(shape, kernels, read, partition=partition)
        self._partition = partition

    def join(self, rendezvous: str) -> None:
        """Return when every rank has joined.

        The group belongs to this model, not to the process.
        """
        cuda, (rank, ranks) = self.kernels.device.type == "cuda", self._partition
        interface = f"{'NCCL' if cuda else 'GLOO'}_SOCKET_IFNAME"
        os.environ.setdefault(interface, socket.if_indextoname(_LOOPBACK_INDEX))
        store = distributed.FileStore(rendezvous, ranks)
        kind: Any = getattr(distributed, "ProcessGroupNCCL" if cuda else "ProcessGroupGloo")
        self._group = kind(store, rank, ranks, _TIMEOUT)

    def logits(self, hidden: Tensor) -> Tensor:
        """Return all logits on the driver, and only this rank's part elsewhere."""
        own, (rank, ranks) = super().logits(hidden).contiguous(), self._partition
        parts = [torch.empty_like(own) for _ in range(ranks)] if rank == 0 else []
        self._group.gather(parts, own, 0).wait()
        if rank:
            return own
        whole = own.new_empty(len(own), self.shape.vocabulary)
        for other, part in enumerate(parts):
            whole[:, Partition(other, ranks).of(self.shape.vocabulary)] = part
        return whole

    def _embed(self, tokens: Array) -> Array:
        kernels, held = self.kernels, self._partition.of(self.shape.vocabulary)
        ids, size = kernels.release(tokens), held.stop - held.start
        rows = super()._embed(kernels.adopt((ids - held.start).clamp(0, size - 1)))
        kernels.release(rows).mul_((ids // size == self._partition.rank)[:, None])
        return self._sum_ranks(rows)

    def _bind_layers(self) -> Callable[..., Array]:
        """Leave the pass uncompiled, since it calls torch to sum over the ranks."""
        return partial(run_layers, self.kernels, self._layers)

    def _sum_ranks(self, part: Array) -> Array:
        self._group.allreduce(self.kernels.release(part)).wait()
        return part
