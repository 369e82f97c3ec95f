"""The scheduler keeps these running totals, both in the engine and in replay."""

from dataclasses import astuple, dataclass, field
from typing import Any, Self

from runtime.limits import MAX_K


@dataclass(slots=True)
class Counters:
    steps: int = 0
    request_steps: int = 0
    head_passes: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generation_tokens: int = 0
    catch_up_tokens: int = 0  # read by the draft beyond its routine
    emitted_tokens: int = 0  # delivered by steps that drafted, after stop handling
    preemptions: int = 0
    draft_waits: int = 0  # request-steps without the draft, for want of its blocks
    # Request-steps by how many tokens they drafted, and by how many of those were accepted.
    by_drafted: list[int] = field(default_factory=lambda: [0] * (MAX_K + 1))
    by_accepted: list[int] = field(default_factory=lambda: [0] * (MAX_K + 1))

    def copy(self) -> Self:
        return type(self)(*astuple(self))

    def plus(self, other: Self, sign: int = 1) -> Self:
        def add(ours: Any, theirs: Any) -> Any:
            return list(map(add, ours, theirs)) if isinstance(ours, list) else ours + sign * theirs

        return type(self)(*map(add, astuple(self), astuple(other)))

    @property
    def drafts(self) -> int:
        return sum(self.by_drafted)

    @property
    def draft_tokens(self) -> int:
        return sum(self.drafted_per_position)

    @property
    def accepted_tokens(self) -> int:
        """As in vLLM, this leaves out the bonus token and is counted before a stop trims it."""
        return sum(self.accepted_per_position)

    @property
    def drafted_per_position(self) -> list[int]:
        longest = max((k for k, count in enumerate(self.by_drafted) if count), default=0)
        return [sum(self.by_drafted[position + 1 :]) for position in range(longest)]

    @property
    def accepted_per_position(self) -> list[int]:
        positions = range(len(self.drafted_per_position))
        return [sum(self.by_accepted[position + 1 :]) for position in positions]
