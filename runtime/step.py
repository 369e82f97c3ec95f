"""The scheduler hands these types to an executor, and gets these back."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from runtime.limits import GRAPH_ROWS, MAX_K
from runtime.params import TokenReport
from runtime.request import Request

PHASES = ("draft", "score", "verify")
NAN_TOKEN = -1  # stands for a token whose logits were not numbers
# After a step the draft lacks one token's KV, or two if all of its guesses were accepted. It always
# reads two again, so that its work is known before the step's result is.
DRAFT_REREAD = 2


@dataclass(slots=True)
class ScheduledRequest:
    """This is one request's part of a step.

    A step may be scheduled while the one before it is still running, and then only the device knows
    how long the sequence is. So the tokens to read are given by their distance from the sequence's
    end, and not by their position.
    """

    request: Request
    epoch: int  # This is the request's epoch when it was scheduled.
    length: int  # This is the sequence's length if every draft token in flight is accepted.
    uncomputed: int  # The target has no KV yet for this many tokens at the sequence's end.
    rows: int  # It reads this many of those now, and picks a token if that is all of them.
    k: int = 0  # It also verifies this many draft tokens.
    depth: int = 0  # The draft model makes this many passes: k for a chain, or fewer for a tree.
    draft_uncomputed: int = 0  # These two mean for the draft model what those above mean for
    draft_rows: int = 0  # the target.
    lookup: Sequence[int] = ()  # These are the k draft tokens, if they were copied.
    match: int = 0  # Copied tokens follow a match of this length.
    depth_limit: int = MAX_K  # The planner finds no use for draft tokens further ahead.
    width: int = 0  # Above 0 they form a tree, and the draft reads this many nodes in a pass.


class StepOutput(NamedTuple):
    tokens: Sequence[Sequence[int]]  # For each request that picks: its accepted drafts and one more
    seconds: tuple[float, float, float]  # The step took this long in each of PHASES.
    head_passes: int
    reports: dict[int, list[TokenReport]]  # The key is the request's index in the step.


class Executor(Protocol):
    def launch(self, step: list[ScheduledRequest]) -> Callable[[], StepOutput]:
        """Start a step, and return a function that waits for it, perhaps after the next has begun.

        Requests that pick no token come last in `step`.
        """

    def lookup(self, request: Request, k: int) -> tuple[int, Sequence[int]]:
        """Do as `SuffixIndex.propose` does, on the request's own text."""


class Clock(Protocol):
    def monotonic(self) -> float: ...

    def sleep(self, seconds: float, /) -> None: ...


class VerifyChunk(NamedTuple):
    first: int
    stop: int
    rows: int


def verify_chunks(ks: Iterable[int], limit: int) -> list[VerifyChunk]:
    """Return the head's passes for requests that draft `ks`.

    Consecutive requests are packed whole into at most `limit` rows. An oversized one goes alone.
    """
    chunks = []
    first = stop = rows = 0
    for k in ks:
        if rows and rows + k + 1 > limit:
            chunks.append(VerifyChunk(first, stop, rows))
            first, rows = stop, 0
        rows += k + 1
        stop += 1
    if rows:
        chunks.append(VerifyChunk(first, stop, rows))
    return chunks


def padded_rows(rows: int) -> int:
    """Round up to a size that has a CUDA graph, if there is one. Each doubling has four sizes."""
    stride = 1 << max((rows - 1).bit_length() - 3, 2)
    return -(-rows // stride) * stride if rows <= GRAPH_ROWS else rows
