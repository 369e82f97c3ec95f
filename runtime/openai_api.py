"""This module reads OpenAI request bodies into prompts and sampling parameters, without torch."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from runtime.errors import RequestError
from runtime.params import MAX_LOGPROBS, SamplingParams
from runtime.settings import explain

MAX_CHOICES = 128
_COMPLETION_TOKENS = 16  # the API's default for /v1/completions

# Fields that we cannot honour, with the values that ask for nothing.
_ONLY: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "function_call": ("none",),
    "functions": ([],),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "suffix": ("",),
    "tool_choice": ("none",),
    "tools": ([],),
}
# These label a request and ask nothing of the answer.
_LABELS = ("metadata", "prompt_cache_key", "safety_identifier", "user")


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _Message(BaseModel):
    model_config = ConfigDict(extra="allow")  # the chat template decides what the rest means

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            raise ValueError("only text parts are supported")
        return "\n".join(part["text"] for part in content)


class _StreamOptions(_Strict):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False
    include_obfuscation: Literal[False] | None = False


class _Call(_Strict):
    model: str | None = None
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    return_token_ids: bool = False
    return_sampling_mask: bool = False
    cache_salt: str | None = Field(default=None, max_length=256)
    max_completion_tokens: int | None = Field(default=None, ge=1)


class _ChatCall(_Call):
    messages: list[_Message] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)


class _CompletionCall(_Call):
    prompt: Any
    logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None


_SAMPLING = SamplingParams.model_fields.keys() - {"logprobs", "sampling_mask"}


@dataclass(frozen=True)
class Call:
    chat: bool
    model: str | None
    prompts: list[Any]
    params: SamplingParams
    n: int
    stream: bool
    final_usage: bool
    running_usage: bool
    token_ids: bool
    cache_salt: str | None

    def choice_params(self, choice: int) -> SamplingParams:
        """Return one choice's parameters. With a seed, the choices take the next seeds in turn."""
        seed = self.params.seed
        if seed is None or not choice:
            return self.params
        return self.params.model_copy(update={"seed": seed + choice})


def read_messages(messages: Any) -> list[dict[str, Any]]:
    return read_call({"messages": messages}, chat=True).prompts[0]


def read_call(body: Any, chat: bool) -> Call:
    if not isinstance(body, dict):
        raise RequestError("The body must be a JSON object.")
    given = {key: value for key, value in body.items() if value is not None and key not in _LABELS}
    given = {key: value for key, value in given.items() if value not in _ONLY.get(key, ())}
    kind = _ChatCall if chat else _CompletionCall
    for key in given:
        if key not in kind.model_fields and key not in _SAMPLING:
            raise RequestError(f"`{key[:80]}` is not supported; leave it out.", key[:80])
    sampling = {key: given.pop(key) for key in _SAMPLING & given.keys()}
    try:
        call = kind.model_validate(given)
        if limit := call.max_completion_tokens:
            if sampling.setdefault("max_tokens", limit) != limit:
                raise RequestError("`max_tokens` and `max_completion_tokens` differ.", "max_tokens")
        elif not chat and "max_tokens" not in body:
            least = sampling.get("min_tokens")
            sampling["max_tokens"] = max(_COMPLETION_TOKENS, least if isinstance(least, int) else 0)
        if isinstance(call, _ChatCall):
            prompts, logprobs = [_conversation(call)], _chat_logprobs(call)
        else:
            prompts, logprobs = _prompts(call.prompt), call.logprobs
        params = SamplingParams(
            **sampling, logprobs=logprobs, sampling_mask=call.return_sampling_mask
        )
    except ValidationError as error:
        key, message = explain(error)
        raise RequestError(f"{message}.", key.partition(".")[0] or None) from error
    if len(prompts) * call.n > MAX_CHOICES:
        raise RequestError(f"Prompts times `n` is over the limit of {MAX_CHOICES}.", "n")
    options = call.stream_options
    usage = bool(options.include_usage), bool(options.continuous_usage_stats)
    extras = call.return_token_ids, call.cache_salt
    return Call(chat, call.model, prompts, params, call.n, call.stream, *usage, *extras)


def _conversation(call: _ChatCall) -> list[dict[str, Any]]:
    """Return the messages. The role `developer` is the one that templates call `system`."""
    return [
        message.model_dump() | {"role": message.role.replace("developer", "system")}
        for message in call.messages
    ]


def _chat_logprobs(call: _ChatCall) -> int | None:
    if call.top_logprobs and not call.logprobs:
        raise RequestError("`top_logprobs` needs `logprobs: true`.", "top_logprobs")
    return (call.top_logprobs or 0) if call.logprobs else None


def _prompts(prompt: Any) -> list[Any]:
    def single(value: Any) -> bool:
        ids = isinstance(value, list) and all(type(token) is int for token in value)
        return ids or isinstance(value, str)

    if single(prompt):
        return [prompt]
    if isinstance(prompt, list) and all(map(single, prompt)):
        return prompt
    raise RequestError("`prompt` must be text, token ids, or a list of either.", "prompt")
