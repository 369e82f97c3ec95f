"""This module applies each request's sampling parameters to its rows of logits."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from runtime.execution.sequences import Sequences
from runtime.execution.streams import Stream
from runtime.kernels.interface import Distribution, Kernels
from runtime.request import Request
from runtime.step import ScheduledRequest

# Whose the rows are, in order, and how many each has.
Owners = Iterable[tuple[ScheduledRequest, int]]


def owned_rows(owners: Owners) -> Iterator[tuple[ScheduledRequest, slice]]:
    start = 0
    for scheduled, count in owners:
        yield scheduled, slice(start, start + count)
        start += count


def adjust(
    logits: Tensor, request: Request, history: Tensor, positions: Tensor, stream: Stream
) -> None:
    """Change fp32 `logits` in place. Each row sees `history` up to its own position, so that draft
    tokens count exactly as if they had been emitted one by one."""
    params, prompt = request.params, len(request.prompt)
    if params.logit_bias:
        tokens = stream.upload(np.array(list(params.logit_bias)))
        logits[:, tokens] += stream.upload(np.array(list(params.logit_bias.values()), np.float32))
    if params.penalizes:
        index = torch.arange(len(history), device=history.device)
        tokens, before = history.long().expand(len(logits), -1), index < positions[:, None]

        def counts(counted: Tensor) -> Tensor:
            return torch.zeros_like(logits).scatter_add_(1, tokens, counted.float())

        if (penalty := params.repetition_penalty) != 1:
            lowered = torch.where(logits > 0, logits / penalty, logits * penalty)
            logits.copy_(lowered.where(counts(before) > 0, logits))
        emitted = counts(before & (index >= prompt))
        logits -= params.frequency_penalty * emitted + params.presence_penalty * (emitted > 0)
    if params.min_tokens and request.stop_ids:
        tokens = stream.upload(np.array(list(request.stop_ids)))
        early = positions[:, None] < prompt + params.min_tokens
        logits[:, tokens] = logits[:, tokens].masked_fill(early, -torch.inf)


def distribution(
    kernels: Kernels,
    sequences: Sequences,
    logits: Tensor,
    slots: Tensor,
    positions: Tensor,
    owners: Owners,
    filtered: bool,
) -> Distribution:
    """Return what each row is sampled from. `logits` is left as it was."""
    asking = [
        (scheduled, rows)
        for scheduled, rows in owned_rows(owners)
        if scheduled.request.params.adjusts
    ]
    if asking:
        logits = logits.to(torch.float32, copy=True)
    for scheduled, rows in asking:
        history = sequences.tokens[scheduled.request.slot, : scheduled.length + scheduled.k]
        adjust(logits[rows], scheduled.request, history, positions[rows], sequences.stream)
    settings = sequences.settings[slots]
    cutoff = kernels.cutoff(logits, settings) if filtered else settings[:, 0] - torch.inf
    return Distribution(logits, settings[:, 0], cutoff)
