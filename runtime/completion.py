"""A caller gets its answer back as one or more completions."""

from dataclasses import dataclass, field

from runtime.params import TokenReport
from runtime.request import FinishReason, Request
from runtime.text import TextStream


@dataclass(frozen=True)
class Completion:
    """This is a whole answer, or the next part of a streamed one.

    Its counts cover the whole answer so far.
    """

    text: str
    tokens: list[int]
    reports: list[TokenReport]
    offsets: list[int]  # where each token starts in the whole answer's text
    finish_reason: FinishReason | None
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    drafts: int
    draft_tokens: int
    accepted_tokens: int


@dataclass
class OutputReader:
    """A reader takes a request's output as it grows."""

    request: Request
    text: TextStream
    _taken: int = field(default=0, init=False)

    @property
    def has_news(self) -> bool:
        return self.request.output_length > self._taken or bool(self.request.finish_reason)

    def take(self) -> Completion:
        request, start = self.request, self._taken
        self._taken = request.output_length
        reports, request.reports = request.reports, []
        return Completion(
            self.text.take(finished=bool(request.finish_reason)),
            request.tokens[len(request.prompt) + start :],
            reports,
            self.text.offsets[start:],
            request.finish_reason,
            len(request.prompt),
            request.cached_tokens,
            request.output_length,
            request.drafts,
            request.draft_tokens,
            request.accepted_tokens,
        )
