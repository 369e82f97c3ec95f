"""The target answers once, and each draft reads those answers once."""

import math
from itertools import pairwise

import torch

from runtime.engine import Engine
from runtime.errors import UserError
from runtime.execution.teacher_forcing import teacher_force
from runtime.models.transformer import Transformer
from runtime.params import ENDLESS
from runtime.proposers.branching import OPTIONS
from runtime.request import Request
from tuner.replay.record import Answer, Guesses
from tuner.workload.corpus import Prompt


def record_answers(engine: Engine, prompts: list[Prompt], tail: int) -> list[Answer]:
    """Answer all prompts in one batch, and continue each early stop for `tail` tokens."""
    asked = [
        prompt.params.replace(logprobs=0, logprobs_mode="processed_logprobs")
        if prompt.params.temperature
        else prompt.params
        for prompt in prompts
    ]
    answers = []
    for done in engine.generate([prompt.tokens for prompt in prompts], asked):
        if done.finish_reason == "error":
            raise UserError("The target's logits were NaN. Try `dtype: bfloat16` or `float32`.")
        probs = [math.exp(report.score) for report in done.reports]
        pieces = [done.text[start:end] for start, end in pairwise([*done.offsets, len(done.text)])]
        stopped = done.finish_reason == "stop"
        answers.append(Answer(done.tokens, len(done.tokens), stopped, probs, pieces))

    early = [
        (
            answer,
            prompt.tokens + answer.tokens,
            params.replace(**ENDLESS, max_tokens=min(left, tail)),
        )
        for prompt, params, answer in zip(prompts, asked, answers, strict=True)
        if (left := (params.max_tokens or 0) - answer.length)
    ]
    tails = engine.generate([tokens for _, tokens, _ in early], [params for *_, params in early])
    for (answer, *_), done in zip(early, tails, strict=True):
        answer.tokens += done.tokens
        answer.target_probs += [math.exp(report.score) for report in done.reports]
    return answers


def record_guesses(
    draft: Transformer, prompt: Prompt, answer: Answer, vocabulary: int, stop_ids: frozenset[int]
) -> Guesses:
    request = Request(prompt.tokens, prompt.params, stop_ids)
    request.tokens += answer.tokens
    guesses, kernels, sampled = Guesses([], []), draft.kernels, prompt.params.temperature > 0
    truth = torch.tensor(request.tokens, device=kernels.device)
    for rows, seeds, positions in teacher_force(draft, request, len(prompt.tokens), vocabulary):
        tokens = truth[positions]
        guesses.coupled += (kernels.pick(rows, seeds, positions) == tokens).tolist()
        confidence, options = kernels.best_options(rows, seeds, positions, sampled)
        found, option = (options == tokens[:, None]).max(1)
        guesses.confidence += confidence.double().round(decimals=4).tolist()
        guesses.option += option.masked_fill(~found, -1).tolist()
        if prompt.params.temperature:
            logit = rows.logits.gather(1, tokens[:, None])[:, 0].float()
            probs = (logit / rows.temperature - kernels.log_mass(rows)).exp() * (
                logit >= rows.cutoff
            )
            guesses.draft_probs += probs.nan_to_num(0).tolist()
    beyond = len(answer.tokens) - len(guesses.coupled)  # past the draft's context
    guesses.coupled += [False] * beyond
    guesses.confidence += [[0.0] * OPTIONS] * beyond
    guesses.option += [-1] * beyond
    guesses.draft_probs += [0.0] * (beyond if prompt.params.temperature else 0)
    return guesses
