"""Every rank but the driver runs this program.

It does what it is sent, and ends with the driver.
"""

import os
import sys
import threading
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch
from torch import Tensor

from runtime.errors import UserError
from runtime.kernels import choose_kernels
from runtime.kernels.interface import Kernels
from runtime.models.architecture import Architecture, Partition
from runtime.models.checkpoint import Checkpoint
from runtime.models.weights import TensorReader, WeightSource
from runtime.parallel.shard import Shard
from runtime.parallel.step_input import StepInput


class ShardSpec(NamedTuple):
    checkpoint: Checkpoint
    weights: WeightSource
    device: torch.device
    dtype: torch.dtype
    fast: bool
    threads: int
    rendezvous: str = ""

    def parts(self, partition: Partition) -> tuple[Architecture, Kernels, TensorReader, Partition]:
        """Return the arguments for that rank's Shard."""
        shape, device = Architecture.of(self.checkpoint), self.device
        if device.type == "cuda":
            torch.cuda.set_device(device := torch.device("cuda", partition.rank))
        torch.set_num_threads(self.threads)  # which the CPU's kernels keep
        kernels = choose_kernels(device, self.dtype, shape.head_size, self.fast)
        return shape, kernels, self.weights(self.checkpoint, device), partition


def _follow(driver: Connection) -> None:
    spec, partition = driver.recv()
    try:
        shard = Shard(*spec.parts(partition))
    except (UserError, torch.OutOfMemoryError) as error:
        return driver.send(str(error))
    driver.send(None)
    driver.recv()  # every rank has loaded
    shard.join(spec.rendezvous)
    arenas: dict[int, Tensor] = {}
    while True:
        _step(shard, arenas, StepInput.rebuild(driver.recv(), shard.kernels.device))


@torch.inference_mode()
def _step(shard: Shard, arenas: dict[int, Tensor], step: StepInput) -> None:
    for number in arenas.keys() - set(step.arenas):
        del arenas[number]
    number, arena_bytes, size = step.pool
    if number not in arenas:
        arenas[number] = torch.empty(arena_bytes, dtype=torch.uint8, device=shard.kernels.device)
    cache = shard.view_cache(arenas[number][:size])
    if step.moves.numel():
        shard.move(cache, *step.moves)
    hidden = shard.forward(step.batch, cache)
    for rows in step.sampled:
        shard.logits(hidden[rows])


def _end_with_driver() -> None:
    """Exit when the driver closes our standard input, even while a collective waits."""
    os.read(0, 1)
    os._exit(0)


def main() -> None:
    threading.Thread(target=_end_with_driver, daemon=True).start()
    try:
        _follow(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        os._exit(0)
