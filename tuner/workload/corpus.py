"""The corpus holds the sampled prompts as tokens. Some are recorded, and the others confirm."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Protocol

from runtime.errors import UserError
from runtime.params import SamplingParams
from tuner.config.study import Workload
from tuner.workload.prompts import Item, Sample


class Encoder(Protocol):
    """This is a tokenizer, either ours or an external engine's."""

    @property
    def chats(self) -> bool: ...

    @property
    def size(self) -> int: ...

    def encode(self, text: str) -> list[int]: ...

    def encode_chat(self, messages: Any) -> list[int]: ...


@dataclass
class Prompt:
    tokens: list[int]
    params: SamplingParams
    category: str
    head: int  # tokens before the last user message's text
    shared: int = 0  # leading tokens that some other prompt has too


@dataclass
class Corpus:
    recorded: list[Prompt]
    unseen: list[Prompt]
    context: int
    sampled: int
    too_long: int
    notes: list[str] = field(default_factory=list)


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def shared_start(prompts: list[Prompt]) -> list[int]:
    """Return the tokens that every prompt starts with."""
    starts = [prompt.tokens[: prompt.shared] for prompt in prompts]
    return min(starts)[: common_length(min(starts), max(starts))]


def running_text(prompts: list[Prompt]) -> list[int]:
    """Return the prompts' own words end to end, to make other prompts from."""
    return [token for prompt in prompts for token in prompt.tokens[prompt.head :]] or [0]


def build_corpus(
    sample: Sample, workload: Workload, tokenizer: Encoder, context: int, seed: int
) -> Corpus:
    defaults = workload.model_dump(include={"max_tokens", "temperature", "top_k", "top_p"})
    prompts, characters = [], context * 64
    for index, item in enumerate(sample.items):
        params = SamplingParams.parse({**defaults, "seed": seed << 16 | index, **item.params})
        if len(str(item.content)) < characters:  # else it cannot fit, and is slow to tokenize
            tokens, head = _encode(item, workload.chat, tokenizer)
            if len(tokens) + (params.max_tokens or 1) <= context:
                prompts.append(Prompt(tokens, params, item.category, head))
    sampled, too_long = len(sample.items), len(sample.items) - len(prompts)
    if not prompts:
        raise UserError(
            f"None of the {sampled} sampled prompts fits the context of {context} tokens with its "
            "`max_tokens`. Lower `max_tokens`, or raise `memory` or `max_context`."
        )
    for first, second in pairwise(sorted(prompts, key=lambda prompt: prompt.tokens)):
        common = common_length(first.tokens, second.tokens)
        first.shared, second.shared = max(first.shared, common), common
    recorded = prompts[: min(workload.record, (len(prompts) + 1) // 2)]
    seen = {tuple(prompt.tokens) for prompt in recorded}
    unseen = [prompt for prompt in prompts[len(recorded) :] if tuple(prompt.tokens) not in seen]

    notes = [
        f"`{name}` in {count} requests is not modelled or sent."
        for name, count in sample.ignored.items()
    ]
    if too_long:
        notes.append(
            f"{too_long} of the {sampled} sampled prompts do not fit the context of {context} "
            "tokens, and were left out."
        )
    if not unseen:
        notes.append("Too few distinct prompts: finalists were measured on the recorded ones.")
    return Corpus(recorded, unseen or recorded, context, sampled, too_long, notes)


def _encode(item: Item, chat: bool, tokenizer: Encoder) -> tuple[list[int], int]:
    content: Any = item.content
    if isinstance(content, str):
        if item.raw or not (chat and tokenizer.chats):
            tokens = tokenizer.encode(content)
            return tokens, common_length(tokens, tokenizer.encode(""))
        content = [{"role": "user", "content": content}]
    if isinstance(content[0], int):
        if not 0 <= min(content) <= max(content) < tokenizer.size:
            raise UserError("A prompt holds token ids that the target's tokenizer lacks.")
        return content, 0
    tokens = tokenizer.encode_chat(content)
    blank = tokenizer.encode_chat([*content[:-1], {**content[-1], "content": ""}])
    return tokens, common_length(tokens, blank)
