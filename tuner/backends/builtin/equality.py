"""This module checks whether speculation changed an answer, and whether rounding explains that."""

from collections.abc import Sequence

import torch

from runtime.engine import Engine
from runtime.execution.teacher_forcing import teacher_force
from runtime.kernels.noise import gumbel
from runtime.params import SamplingParams
from runtime.request import Request
from tuner.storage.result import Difference
from tuner.workload.corpus import common_length

_ROUNDING_STEPS = 3
_FP32_ROUNDING = 2e-5  # what a deep model's sums lose, relative to its largest logit


def compare(
    engine: Engine,
    prompt: Sequence[int],
    params: SamplingParams,
    plain: list[int],
    speculated: list[int],
) -> Difference | None:
    """Return the first difference with the target's margin there, or None if there is none."""
    if plain == speculated:
        return None
    position = common_length(plain, speculated)
    if position == min(len(plain), len(speculated)):  # one just ended, which no rounding explains
        return Difference(position=position, margin=None, tolerance=0, fault=True)
    request = engine.prepare(prompt, params).request
    margin, tolerance = _margin(engine, request, plain[: position + 1], speculated[position])
    return Difference(
        position=position, margin=margin, tolerance=tolerance, fault=not margin <= tolerance
    )


def _margin(engine: Engine, request: Request, plain: list[int], other: int) -> tuple[float, float]:
    """Return how far the logits must move for `other` to replace the last token of `plain`.

    Also return how far rounding could move them.
    """
    target, params = engine.library.target, request.params
    request.tokens += plain
    ((rows, seeds, positions),) = teacher_force(
        target, request, len(request.tokens) - 1, target.shape.vocabulary
    )
    logits, pair = rows.logits[0].float(), [plain[-1], other]
    scores = (logits + params.temperature * gumbel(seeds, positions, len(logits))[0])[pair]
    margin = float((scores[0] - scores[1]).abs())
    if params.filters:
        # The better of the two may instead have stood on the edge of a filter.
        better = logits[pair[int(scores.argmax())]]
        margin = min(margin, float((better - rows.cutoff[0]).abs()) or _gap_below(logits, better))
        if params.top_p < 1:
            kept = logits.topk(min(params.top_k or len(logits), len(logits))).values
            above = (kept / params.temperature).softmax(0)[kept > better].sum()
            margin = min(margin, abs(float(above) - params.top_p) * 4 * params.temperature)
    rounding = max(_ROUNDING_STEPS * torch.finfo(target.kernels.dtype).eps, _FP32_ROUNDING)
    return margin, rounding * max(float(logits[pair].abs().max()), 1)


def _gap_below(logits: torch.Tensor, logit: torch.Tensor) -> float:
    return float(logit - logits.masked_fill(logits >= logit, -torch.inf).max())
