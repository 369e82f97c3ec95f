"""What the scheduler hands to an executor, and what comes back."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from runtime.params import TokenReport
from runtime.request import Request

PHASES = ("draft", "score", "verify")
NAN_TOKEN = -1  # stands for a token whose logits were not numbers
# After a step the draft lacks one token's KV, or two if all of its guesses were accepted. It always
# reads two again, so that its work is known before the step's result is.
DRAFT_REREAD = 2


@dataclass(slots=True)
class ScheduledRequest:
    """One request's part of a step.

    Ranges count back from the sequence's end, because only the device knows where that is while
    the previous step is in flight.
    """

    request: Request
    epoch: int
    length: int  # at least the sequence's true length
    uncomputed: int  # tokens that the target has not read
    rows: int  # how many of those it reads now; it picks a token if that is all of them
    k: int = 0
    depth: int = 0  # passes of the draft model: k for a chain, and perhaps fewer for a tree
    draft_uncomputed: int = 0
    draft_rows: int = 0
    lookup: Sequence[int] = ()  # the k draft tokens, if they were looked up
    match: int = 0  # and the length of the match that they follow
    branches: bool = False  # whether they form a tree


class StepOutput(NamedTuple):
    tokens: Sequence[Sequence[int]]  # for each Work: the accepted drafts and one token more
    seconds: tuple[float, float, float]  # in each of PHASES
    head_passes: int
    reports: dict[int, list[TokenReport]]  # by index of the Work, for those that asked


class Executor(Protocol):
    def launch(self, step: list[ScheduledRequest]) -> Callable[[], StepOutput]:
        """Start a step. The function returned waits for it, perhaps after the next has begun.

        Work that picks no token comes last in `step`.
        """

    def lookup(self, request: Request, k: int) -> tuple[int, Sequence[int]]:
        """As `SuffixIndex.propose`, on the request's own text."""


class Clock(Protocol):
    def monotonic(self) -> float: ...

    def sleep(self, seconds: float, /) -> None: ...


class VerifyChunk(NamedTuple):
    first: int
    stop: int
    rows: int


def pack_chunks(row_counts: Iterable[int], limit: int) -> list[VerifyChunk]:
    """Pack consecutive requests whole into at most `limit` rows. An oversized one goes alone."""
    chunks = []
    first = stop = rows = 0
    for count in row_counts:
        if rows and rows + count > limit:
            chunks.append(VerifyChunk(first, stop, rows))
            first, rows = stop, 0
        rows += count
        stop += 1
    if rows:
        chunks.append(VerifyChunk(first, stop, rows))
    return chunks


def bucket(count: int) -> int:
    """Round up to a size that a CUDA graph is captured for: four of them to each doubling."""
    stride = 1 << max((count - 1).bit_length() - 3, 0)
    return -(-count // stride) * stride


def verify_chunks(ks: Sequence[int], limit: int, padded_to: int = 0) -> list[VerifyChunk]:
    """The head's passes for requests that draft `ks`. Padded, only the largest k counts."""
    if padded_to and ks:
        return pack_chunks([max(ks) + 1] * padded_to, limit)
    return pack_chunks([k + 1 for k in ks], limit)
