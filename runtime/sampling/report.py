"""Logprobs, ranks and sampling masks are read off after sampling, and never affect it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from runtime.kernels.interface import Distribution
from runtime.params import TokenReport
from runtime.step import ScheduledRequest


def report(
    scheduled: ScheduledRequest, raw: Tensor, processed: Distribution, tokens: Tensor
) -> list[Tensor]:
    """Compute the score, rank, top scores, top ids and mask of a request's rows, on the device."""
    params, tokens = scheduled.request.params, tokens.long().clamp(min=0)[:, None]
    scores = processed.logits.float()
    dropped = (scores < processed.cutoff[:, None]) & params.filters
    if not params.sampling_mask:
        mask = dropped[:, :0]
    elif params.temperature:
        mask = ~dropped & scores.isfinite()
    else:
        mask = torch.arange(scores.shape[1], device=scores.device) == tokens
    if params.logprobs_mode.startswith("raw"):
        scores = raw.float()
    else:
        scores = (scores / (params.temperature or 1)).masked_fill(dropped, -torch.inf)
    rank = (scores > scores.gather(1, tokens)).sum(1) + 1
    if params.logprobs_mode.endswith("logprobs"):
        scores = scores.log_softmax(-1)
    top = scores.topk(min(params.logprobs or 0, scores.shape[1]))
    return [scores.gather(1, tokens)[:, 0], rank, top.values, top.indices, mask]


def read_reports(
    step: list[ScheduledRequest],
    tokens: Sequence[Sequence[int]],
    asked: dict[int, list[Tensor]],
    fetched: list[Tensor],
) -> dict[int, list[TokenReport]]:
    """Build the reports on the host. `fetched` holds copies of the tensors in `asked`."""
    copies, reports = iter(fetched), {}
    for index, parts in asked.items():
        scores, ranks, top_scores, top_ids, masks = (next(copies).numpy() for _ in parts)
        masked = step[index].request.params.sampling_mask
        reports[index] = [
            TokenReport(
                token,
                float(scores[row]),
                int(ranks[row]),
                list(zip(top_ids[row].tolist(), top_scores[row].tolist(), strict=True)),
                masks[row].nonzero()[0].tolist() if masked else None,
            )
            for row, token in enumerate(tokens[index])
        ]
    return reports
