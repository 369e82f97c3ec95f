"""This module writes completions as OpenAI replies and stream chunks."""

import time
import uuid
from typing import Any

from tokenizers import decoders
from transformers.convert_slow_tokenizer import bytes_to_unicode

from runtime.completion import Completion
from runtime.models.tokenizer import Tokenizer
from runtime.openai_api import Call

_IMPOSSIBLE = -9999.0  # how the API writes a logprob of minus infinity
_BYTE_OF = {symbol: byte for byte, symbol in bytes_to_unicode().items()}


class ReplyBuilder:
    """This builds one call's reply. Give it each part of each choice, in order."""

    def __init__(self, call: Call, model: str, tokenizer: Tokenizer) -> None:
        self._call, self._tokenizer = call, tokenizer
        self._latest: dict[int, Completion] = {}
        kind = "chat.completion.chunk" if call.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if call.chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": kind if call.chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def body(self, choices: list[dict[str, Any]], usage: bool) -> dict[str, Any]:
        return {**self._head, "choices": choices, **({"usage": self._usage()} if usage else {})}

    def choice(self, index: int, part: Completion) -> dict[str, Any]:
        call, first = self._call, index not in self._latest
        self._latest[index] = part
        choice: dict[str, Any] = {"index": index, "finish_reason": part.finish_reason}
        if call.chat:
            role = {"role": "assistant"} if first else {}
            choice["delta" if call.stream else "message"] = {**role, "content": part.text}
        else:
            choice["text"] = part.text
        asked = self._chat_logprobs if call.chat else self._text_logprobs
        choice["logprobs"] = None if call.params.logprobs is None else asked(part)
        if call.token_ids:
            choice["token_ids"] = part.tokens
        if call.params.sampling_mask:
            choice["sampling_mask"] = [report.mask for report in part.reports]
        if part.finish_reason:
            choice["speculation"] = {
                "drafts": part.drafts,
                "draft_tokens": part.draft_tokens,
                "accepted_tokens": part.accepted_tokens,
            }
        return choice

    def _usage(self) -> dict[str, Any]:
        parts = self._latest.values()
        # The n choices of a prompt share it, and it counts once.
        prompts = {index // self._call.n: part for index, part in self._latest.items()}.values()
        prompt = sum(part.prompt_tokens for part in prompts)
        output = sum(part.output_tokens for part in parts)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": sum(part.cached_tokens for part in prompts)},
            "draft_tokens": sum(part.draft_tokens for part in parts),
            "accepted_tokens": sum(part.accepted_tokens for part in parts),
        }

    def _bytes(self, token: int) -> bytes:
        """Return a token's bytes, which may be only part of a character."""
        backend = self._tokenizer.backend
        piece = backend.id_to_token(token) or ""
        if isinstance(backend.decoder, decoders.ByteLevel) and set(piece) <= _BYTE_OF.keys():
            return bytes(_BYTE_OF[symbol] for symbol in piece)
        if len(piece) == len("<0xFF>") and piece.startswith("<0x"):
            return bytes.fromhex(piece[3:5])
        return piece.replace("▁", " ").encode()

    def _text(self, token: int) -> str:
        return self._bytes(token).decode(errors="backslashreplace")

    def _chat_logprobs(self, part: Completion) -> dict[str, Any]:
        def entry(token: int, score: float) -> dict[str, Any]:
            text, raw = self._text(token), list(self._bytes(token))
            return {"token": text, "logprob": max(score, _IMPOSSIBLE), "bytes": raw}

        content = [
            entry(report.token, report.score)
            | {"rank": report.rank, "top_logprobs": [entry(*pair) for pair in report.top]}
            for report in part.reports
        ]
        return {"content": content}

    def _text_logprobs(self, part: Completion) -> dict[str, Any]:
        return {
            "tokens": [self._text(report.token) for report in part.reports],
            "token_logprobs": [max(report.score, _IMPOSSIBLE) for report in part.reports],
            "top_logprobs": [
                {
                    self._text(token): max(score, _IMPOSSIBLE)
                    for token, score in (*report.top, (report.token, report.score))
                }
                for report in part.reports
            ],
            "text_offset": part.offsets,
            "ranks": [report.rank for report in part.reports],
        }
