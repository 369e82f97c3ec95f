"""Teacher forcing shows what a model would predict at each token of a given text."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from runtime.execution.drafter import fit_vocabulary
from runtime.execution.plan import Rows
from runtime.execution.sequences import Sequences
from runtime.execution.streams import Stream
from runtime.kernels.interface import Distribution
from runtime.limits import BLOCK_TOKENS
from runtime.models.transformer import Transformer
from runtime.request import Request
from runtime.sampling.adjust import distribution
from runtime.step import ScheduledRequest

_PASS_ROWS = 256


@torch.inference_mode()
def teacher_force(
    model: Transformer, request: Request, first: int, vocabulary: int
) -> Iterator[tuple[Distribution, Tensor, Tensor]]:
    """Yield the distributions that `model` gives for each of `request.tokens[first:]`.

    They follow the request's own parameters. Rows come in chunks, with their seeds and positions,
    and end at the model's context.
    """
    device, length = model.kernels.device, min(len(request.tokens) - 1, model.shape.context)
    request.slot = 0
    scheduled = ScheduledRequest(request, request.epoch, len(request.tokens), 0, 0)
    sequences = Sequences(1, len(request.tokens), Stream(device))
    sequences.upload_new([scheduled])
    blocks = -(-length // BLOCK_TOKENS)
    memory = torch.empty(blocks * model.footprint.block_bytes, dtype=torch.uint8, device=device)
    cache = model.view_cache(memory)
    table = torch.arange(blocks, dtype=torch.int32, device=device)[None]
    slot = np.zeros(1, np.int64)
    for start in range(0, length, _PASS_ROWS):
        count = min(_PASS_ROWS, length - start)
        behind = slot + (start - len(request.tokens))
        batch = sequences.batch(Rows.of(slot + count), slot, behind, table)
        batch.tokens.clamp_(max=model.shape.vocabulary - 1)
        wanted = torch.arange(count, device=device)[max(first - 1 - start, 0) :]
        hidden = model.forward(batch, cache, partial(list, [wanted] if len(wanted) else []))[wanted]
        positions = batch.positions[wanted] + 1
        if len(hidden):
            logits = fit_vocabulary(model.logits(hidden), vocabulary)
            slots, owners = torch.zeros_like(positions), [(scheduled, len(hidden))]
            filtered = request.params.filters
            rows = distribution(
                model.kernels, sequences, logits, slots, positions, owners, filtered
            )
            yield rows, sequences.seeds[slots], positions
