"""Draft tokens copied from earlier in the request's own text."""

from collections.abc import Sequence

_LONGEST_MATCH = 4
_SHORTEST_MATCH = 2


class NgramIndex:
    """Where each short run of one growing sequence was last followed by something.

    Indexing is incremental, so a request costs time in proportion to its length.
    """

    def __init__(self) -> None:
        self._followed_at: dict[tuple[int, ...], int] = {}
        self._indexed = _SHORTEST_MATCH

    def propose(self, tokens: Sequence[int], k: int) -> list[int]:
        """What followed the longest earlier match of the end of `tokens`: `k` tokens, or none."""
        length = len(tokens)
        for end in range(self._indexed, length):
            for size in range(_SHORTEST_MATCH, min(_LONGEST_MATCH, end) + 1):
                self._followed_at[tuple(tokens[end - size : end])] = end
        self._indexed = max(self._indexed, length)
        for size in range(_LONGEST_MATCH, _SHORTEST_MATCH - 1, -1):
            start = self._followed_at.get(tuple(tokens[-size:]))
            if start is not None:
                # A copy that reaches the end goes on into itself, as repeating text does.
                return [tokens[start + offset % (length - start)] for offset in range(k)]
        return []
