"""The target's answers and how each draft would guess them. Speculation does not change the text,
so this decides acceptance for every k."""

from dataclasses import dataclass, field

import numpy as np

from runtime.config import LOOKUPS, MAX_K
from runtime.proposers.lookup import NgramIndex
from tuner.workload.corpus import Prompt


@dataclass
class Answer:
    # The answer, then what the target would have said next: drafts accepted past a stop count too.
    tokens: list[int]
    length: int
    stopped: bool  # whether it ended before its length cap
    target_probs: list[float] = field(default_factory=list)  # after the filters; empty if greedy
    pieces: list[str] = field(default_factory=list)  # the text that each of its tokens adds


@dataclass
class Guesses:
    """One draft model along one answer, given the true text before each token."""

    coupled: list[bool]  # it picks the target's token under the shared noise
    greedy: list[bool]  # its likeliest token is the target's
    draft_probs: list[float]  # of the target's token, after the filters; empty if greedy


@dataclass
class Record:
    prompts: list[Prompt]
    answers: list[Answer]
    guesses: dict[str, list[Guesses]]

    def runs(self, index: int, draft: str, method: str) -> list[int]:
        """For a step that starts at each token of an answer, how many of an endless draft stand.
        It is -1 where a lookup finds nothing. `method` may also be `greedy`, for engines whose
        drafts do not sample."""
        prompt, answer = self.prompts[index], self.answers[index]
        if draft == "none":
            return [-1] * len(answer.tokens)
        if draft in LOOKUPS:
            return _lookup_runs(prompt.tokens, answer.tokens)
        guesses = self.guesses[draft][index]
        if method in ("ratio", "block") and prompt.params.temperature:
            # These use noise of their own, so they replay in distribution only.
            ratios = np.divide(guesses.draft_probs, np.maximum(answer.target_probs, 1e-30))
            uniforms = np.random.default_rng(index).random(len(ratios))
            if method == "block":
                return [
                    _leading(ratios[start : start + MAX_K].cumprod() >= uniform)
                    for start, uniform in enumerate(uniforms)
                ]
            hits = uniforms < ratios
        else:
            hits = np.array(guesses.greedy if method == "greedy" else guesses.coupled)
        return [_leading(hits[start : start + MAX_K]) for start in range(len(hits))]


def _leading(flags: np.ndarray) -> int:
    return int(flags.cumprod().sum())


def _lookup_runs(prompt: list[int], answer: list[int]) -> list[int]:
    index, text, runs = NgramIndex(), list(prompt), []
    for start, token in enumerate(answer):
        truth = answer[start : start + MAX_K]
        proposal = index.propose(text, len(truth))
        runs.append(_leading(np.equal(proposal, truth)) if proposal else -1)
        text.append(token)
    return runs
