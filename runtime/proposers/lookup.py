"""These proposers copy draft tokens from the request's own text or, if asked, other answers."""

from collections.abc import Sequence
from itertools import takewhile

from runtime.limits import MAX_K
from runtime.proposers.interface import Proposer

_SHARED_TOKENS = 200_000  # then it starts afresh
_BETWEEN_ANSWERS = -1


class NgramLookup(Proposer):
    """It copies all k tokens after any match of two."""

    kind, needs_last_token = "ngram", True

    def copy_length(self, match: int, k: int) -> int:
        return k if match >= 2 else 0


class SuffixLookup(Proposer):
    """It copies as many tokens as matched, up to k."""

    kind, needs_last_token = "suffix", True

    def copy_length(self, match: int, k: int) -> int:
        return min(k, match)


class SuffixIndex:
    """This is a suffix automaton over one growing sequence. A token costs constant time."""

    def __init__(self) -> None:
        # For each state: its transitions, its suffix link, its longest string, and where that ends.
        self._next: list[dict[int, int]] = [{}]
        self._link, self._longest, self._end = [-1], [0], [0]
        self._last = 0

    def follow(self, tokens: Sequence[int]) -> None:
        """Index whatever `tokens` has gained since the last call."""
        for position in range(self._longest[self._last], len(tokens)):
            self._extend(tokens[position])

    def propose(self, tokens: Sequence[int], k: int) -> tuple[int, list[int]]:
        """Find the longest end of `tokens` that also occurs earlier.

        Return its length, and the `k` tokens that followed it there.
        """
        self.follow(tokens)
        match = max(self._link[self._last], 0)
        if not match:
            return 0, []
        start = self._end[match]
        # A copy that reaches the end goes on into itself, as repeating text does.
        return self._longest[match], [tokens[start + i % (len(tokens) - start)] for i in range(k)]

    def find(self, tokens: Sequence[int]) -> tuple[int, int]:
        """Find the longest end of another text, `tokens`, that occurs in this one.

        Return its length, and where that occurrence ends.
        """
        state = length = 0
        for token in tokens:
            while state and token not in self._next[state]:
                state = self._link[state]
                length = self._longest[state]
            if token in self._next[state]:
                state, length = self._next[state][token], length + 1
        return length, self._end[state]

    def _add(self, transitions: dict[int, int], link: int, longest: int, end: int) -> int:
        self._next.append(transitions)
        self._link.append(link)
        self._longest.append(longest)
        self._end.append(end)
        return len(self._end) - 1

    def _extend(self, token: int) -> None:
        following, link, longest = self._next, self._link, self._longest
        state, length = self._last, longest[self._last] + 1
        new = self._last = self._add({}, 0, length, length)
        while state >= 0 and token not in following[state]:
            following[state][token] = new
            state = link[state]
        if state < 0:
            return
        seen = link[new] = following[state][token]
        if longest[seen] > longest[state] + 1:
            clone = self._add(
                dict(following[seen]), link[seen], longest[state] + 1, self._end[seen]
            )
            link[seen] = link[new] = clone
            while state >= 0 and following[state].get(token) == seen:
                following[state][token] = clone
                state = link[state]


class SharedAnswers:
    """This keeps finished answers for later requests to copy from.

    How fast a request then runs can reveal what others were told, so only `lookup_across_requests`
    turns this on.
    """

    def __init__(self) -> None:
        self._text: list[int] = []
        self._index = SuffixIndex()

    def add(self, answer: Sequence[int]) -> None:
        if len(self._text) > _SHARED_TOKENS:
            self._text, self._index = [], SuffixIndex()
        self._text += [*answer, _BETWEEN_ANSWERS]
        self._index.follow(self._text)

    def propose(self, tokens: Sequence[int], k: int) -> tuple[int, list[int]]:
        """Do as `SuffixIndex.propose` does, but stop at an answer's end."""
        match, start = self._index.find(tokens[-MAX_K:])
        following = list(takewhile(lambda token: token >= 0, self._text[start : start + k]))
        return (match, following) if match and following else (0, [])
