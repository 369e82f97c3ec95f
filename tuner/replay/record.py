"""The record holds the target's answers, and how each draft would guess them.

Speculation does not change the text, so this decides acceptance for every k.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, islice

import numpy as np

from runtime.limits import MAX_K
from runtime.proposers.branching import WORTH_A_PASS
from runtime.proposers.lookup import SuffixIndex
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
    """These are one draft model's guesses along one answer, given the true text before each."""

    coupled: list[bool]  # it picks the target's token under the shared noise
    draft_probs: list[float]  # of the target's token, after the filters; empty if greedy
    # For trees: its log confidence in its best few tokens, and which is the target's, or -1.
    confidence: list[list[float]] = field(default_factory=list)
    option: list[int] = field(default_factory=list)


@dataclass
class Record:
    """Each method gives a value for a step that would start at each token of answer `index`."""

    prompts: list[Prompt]
    answers: list[Answer]
    guesses: dict[str, list[Guesses]]

    def copy(self) -> "Record":
        """Return one that can be extended without changing this."""
        guesses = {draft: list(each) for draft, each in self.guesses.items()}
        return Record(list(self.prompts), list(self.answers), guesses)

    def chain_runs(self, index: int, draft: str, method: str) -> list[int]:
        """Return how many tokens of an endless chain are accepted."""
        answer, guesses = self.answers[index], self.guesses[draft][index]
        if method in ("ratio", "block") and self.prompts[index].params.temperature:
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
            hits = np.array(guesses.coupled)
        return [_leading(hits[start : start + MAX_K]) for start in range(len(hits))]

    def tree_runs(self, index: int, draft: str, k: int, depth: int, width: int) -> list[int]:
        """Return how many tokens of a tree of `k` nodes are accepted."""
        levels = list(islice(self._beam_search(index, draft, width), depth))
        every = np.hstack([chances for chances, _, _ in levels])
        kept = [np.isfinite(true) & ((every > true[:, None]).sum(1) < k) for _, _, true in levels]
        return np.sum(kept, 0).tolist()

    def tree_promise(self, index: int, draft: str, width: int) -> list[int]:
        """Return after how many passes the beam is no longer worth another."""
        beams = islice(self._beam_search(index, draft, width), MAX_K)
        worth = [np.exp(beam).sum(1) >= WORTH_A_PASS for _, beam, _ in beams]
        return (1 + np.sum(worth, 0)).tolist()

    def _beam_search(
        self, index: int, draft: str, width: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For each depth, yield the log chances of its nodes, of the beam, and of the true node.

        Past a miss the real draft reads a wrong token, which no record holds. Its confidence there
        is taken from the true text.
        """
        guesses = self.guesses[draft][index]
        confidence, option = np.array(guesses.confidence), np.array(guesses.option)
        starts = np.arange(len(option))
        in_truth = np.where(option >= 0, confidence[starts, option], -np.inf)
        beam, true = np.zeros((len(starts), 1)), np.zeros(len(starts))
        for ahead in count():
            at = (starts + ahead) % len(starts)
            chances = (beam[:, :, None] + confidence[at, None]).reshape(len(starts), -1)
            beam, true = np.sort(chances)[:, -width:], true + in_truth[at]
            yield chances, beam, true
            true = np.where(true >= beam[:, 0], true, -np.inf)

    def lookups(self, index: int) -> tuple[list[int], list[int]]:
        """Return the longest match's length, and how many of the tokens after it are accepted."""
        answer, text = self.answers[index].tokens, list(self.prompts[index].tokens)
        suffixes, matches, runs = SuffixIndex(), [], []
        for start, token in enumerate(answer):
            truth = answer[start : start + MAX_K]
            match, proposal = suffixes.propose(text, len(truth))
            matches.append(match)
            runs.append(_leading(np.equal(proposal, truth)) if match else 0)
            text.append(token)
        return matches, runs


def _leading(flags: np.ndarray) -> int:
    return int(flags.cumprod().sum())
