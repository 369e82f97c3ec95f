"""A request holds its tokens and its progress through the engine."""

import hashlib
import os
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from runtime.blocks import BlockTable
from runtime.errors import RequestError
from runtime.limits import BLOCK_TOKENS
from runtime.params import SamplingParams, TokenReport

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(slots=True, eq=False)
class Request:
    prompt: Sequence[int]
    params: SamplingParams
    stop_ids: frozenset[int] = frozenset()
    # Sees each emitted token, and returns True to stop there.
    watch: Callable[[int], bool] | None = None
    # Blocks that reach past this many tokens are cached for this request alone.
    private_from: int | None = None
    salt: bytes = b""
    # Whatever the executor keeps for this request between steps.
    state: Any = None

    tokens: list[int] = field(init=False)  # the prompt and the committed output
    reports: list[TokenReport] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    # `length` runs ahead of `tokens` while a step is in flight: it assumes that every draft token
    # is accepted, and commit takes the rejected ones off again.
    length: int = field(init=False)
    max_length: int = 0
    target: BlockTable = field(default_factory=BlockTable)
    draft: BlockTable = field(default_factory=BlockTable)
    slot: int = -1  # its row in the executor's tables while it runs
    epoch: int = 0  # rises when it leaves its slot, which voids steps in flight

    arrived_at: float = 0.0
    scheduled_at: float | None = None
    first_token_at: float | None = None
    finished_at: float | None = None

    cached_tokens: int = 0
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    recent_hits: float = 0  # its fading record with the draft model, for `k: auto`
    recent_tries: float = 0

    _block_hashes: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.tokens = list(self.prompt)
        self.length = len(self.tokens)

    @property
    def output(self) -> list[int]:
        return self.tokens[len(self.prompt) :]

    @property
    def output_length(self) -> int:
        return len(self.tokens) - len(self.prompt)

    @property
    def seed(self) -> int:
        """These 32 bits key the request's noise. Without a seed, they are new at every read."""
        seed = os.urandom(8) if self.params.seed is None else str(self.params.seed).encode()
        return int.from_bytes(hashlib.blake2b(seed, digest_size=4).digest())

    def fit(self, context: int) -> int:
        """Return the length at which the request must end, or raise if that is beyond `context`."""
        prompt, params = len(self.prompt), self.params
        wanted = params.max_tokens or max(params.min_tokens, 1)
        if not prompt:
            raise RequestError("The prompt is empty.", "prompt")
        if prompt + wanted > context:
            raise RequestError(
                f"{prompt} prompt tokens and {wanted} to generate exceed the limit of {context}, "
                "set by the model's context, `max_context` and `memory`. Shorten the prompt or "
                "lower `max_tokens`.",
                "prompt" if prompt >= context else "max_tokens",
            )
        return prompt + params.max_tokens if params.max_tokens else context

    def block_hashes(self, tokens: int) -> list[bytes]:
        """Return a hash for each full block within `tokens`, which covers all text before it."""
        known, count = self._block_hashes, min(tokens, len(self.tokens)) // BLOCK_TOKENS
        for index in range(len(known), count):
            start = index * BLOCK_TOKENS
            before = known[-1] if known else hashlib.sha256(self.salt).digest()
            if self.private_from is not None and index == self.private_from // BLOCK_TOKENS:
                before = os.urandom(16)
            block = array("i", self.tokens[start : start + BLOCK_TOKENS])
            known.append(hashlib.sha256(before + block.tobytes()).digest())
        return known[: max(count, 0)]
