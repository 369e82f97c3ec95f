"""This module decodes a request's output token by token, and finds its stop strings."""

from collections.abc import Callable, Sequence

from runtime.params import SamplingParams

_LEAD_TOKENS = 4  # decoders treat a text's first token specially, so some context goes before it
_LONGEST_CHARACTER_TOKENS = 8


class TextStream:
    """Call it with each emitted token. It returns True when a stop string has appeared."""

    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        prompt: Sequence[int],
        params: SamplingParams,
        stop_ids: frozenset[int],
    ) -> None:
        self._decode, self._params, self._stop_ids = decode, params, stop_ids
        self._read = list(prompt[-_LEAD_TOKENS:])
        if decode(self._read).endswith("\ufffd"):
            self._read = []
        self._unread: list[int] = []  # the start of a character that is not yet whole
        self._held = ""  # decoded, but not yet taken
        self._count = 0
        self._keep = max(map(len, params.stop), default=1) - 1
        self.offsets: list[int] = []  # where each token starts in the whole text
        self._length = 0

    def __call__(self, token: int) -> bool:
        self._count += 1
        self.offsets.append(self._length)
        if token in self._stop_ids:
            return False
        self._unread.append(token)
        fresh = self._fresh()
        if not fresh or (fresh[-1] == "\ufffd" and len(self._unread) < _LONGEST_CHARACTER_TOKENS):
            self._unread = self._unread if fresh else self._unread[-_LONGEST_CHARACTER_TOKENS:]
            return False
        self._read, self._unread = self._unread, []
        checked = len(self._held)
        self._held += fresh
        self._length += len(fresh)
        if self._count <= self._params.min_tokens:
            return False
        found = [self._held.find(s, max(checked - len(s) + 1, 0)) for s in self._params.stop]
        if max(found, default=-1) < 0:
            return False
        self._held = self._held[: min(index for index in found if index >= 0)]
        return True

    def take(self, finished: bool) -> str:
        """Return the text since the last call, less whatever may yet start a stop string."""
        if finished:
            self._held += self._fresh()
            self._unread = []
        end = len(self._held) if finished else max(len(self._held) - self._keep, 0)
        text, self._held = self._held[:end], self._held[end:]
        return text

    def _fresh(self) -> str:
        return self._decode(self._read + self._unread)[len(self._decode(self._read)) :]
