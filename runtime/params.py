"""These parameters say how one request is sampled."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from runtime.settings import Settings

MAX_LOGPROBS = 20
# With these, only `max_tokens` ends a request.
ENDLESS: dict[str, Any] = {"ignore_eos": True, "stop": (), "stop_token_ids": (), "min_tokens": 0}

TokenId = Annotated[int, Field(ge=0, lt=2**31)]
StopStrings = Annotated[
    tuple[Annotated[str, Field(min_length=1, max_length=256)], ...],
    Field(max_length=16),
    BeforeValidator(lambda value: (value,) if isinstance(value, str) else value),
]
LogprobsMode = Literal["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]


def _no_limit_is_zero(value: Any) -> Any:
    return 0 if value == -1 else value


class SamplingParams(Settings):
    """They apply in this order: bias, penalties, temperature, min_p, top_k and top_p."""

    max_tokens: int | None = Field(default=None, ge=1)  # None: until the context is full
    min_tokens: int = Field(default=0, ge=0)
    temperature: float = Field(default=1.0, ge=0, le=100)
    top_k: Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(_no_limit_is_zero)] = 0
    top_p: float = Field(default=1.0, gt=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    repetition_penalty: float = Field(default=1.0, ge=0.01, le=100)
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field(
        default={}, max_length=1024
    )
    stop: StopStrings = ()
    stop_token_ids: tuple[TokenId, ...] = Field(default=(), max_length=1024)
    ignore_eos: bool = False
    logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)
    logprobs_mode: LogprobsMode = "raw_logprobs"
    sampling_mask: bool = False

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError("`min_tokens` is above `max_tokens`; lower it")
        if self.sampling_mask and self.temperature and not self.filters:
            raise ValueError("`sampling_mask` needs `top_k`, `top_p` or `min_p` to filter by")
        return self

    def repeats_under(self, verification: str) -> bool:
        """Say whether its seed gives the same answer with speculation as without."""
        return not self.temperature or verification == "coupled"

    @property
    def filters(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)

    @property
    def penalizes(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @property
    def per_request(self) -> bool:
        """This is true if its rows need work of their own, beyond what the whole batch gets."""
        return self.adjusts or self.reports

    @property
    def adjusts(self) -> bool:
        return bool(self.logit_bias or self.min_tokens) or self.penalizes

    @property
    def reports(self) -> bool:
        return self.logprobs is not None or self.sampling_mask


@dataclass(frozen=True, slots=True)
class TokenReport:
    """These are the scores behind one emitted token, in the request's `logprobs_mode`."""

    token: int
    score: float
    rank: int  # 1 is the likeliest
    top: list[tuple[int, float]]
    mask: list[int] | None  # the ids that survived the filters
