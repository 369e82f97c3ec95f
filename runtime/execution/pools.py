"""A pool is one model's KV memory, and runs that model's passes over it."""

from collections.abc import Callable

from torch import Tensor

from runtime.blocks import BlockTable
from runtime.execution.plan import stack_tables
from runtime.execution.streams import Stream
from runtime.kernels.interface import Batch
from runtime.models.transformer import Transformer


class Pool:
    tables: Tensor  # The current step's block ids are here, as [entries, blocks].

    def __init__(self, model: Transformer, memory: Tensor, stream: Stream, max_batch: int) -> None:
        self.model, self._stream = model, stream
        self.blocks = memory.view(-1, model.footprint.block_bytes)
        self._cache = model.view_cache(memory)
        self._graphs = stream.graphs_for(model, self._cache, max_batch)

    def upload(self, tables: list[BlockTable]) -> None:
        self.tables = self._stream.upload(stack_tables(tables))

    def forward(
        self, batch: Batch, sampled: Callable[[], list[Tensor]] = list, only_sampled: bool = False
    ) -> Tensor:
        """Do as `Transformer.forward` does. The result holds until the stream's next pass."""
        if self._graphs and self._graphs.fits(batch):
            return self._graphs.forward(batch)
        return self.model.forward(batch, self._cache, sampled, only_sampled)

    def move(self, sources: Tensor, destinations: Tensor) -> None:
        self.model.move(self._cache, sources, destinations)
