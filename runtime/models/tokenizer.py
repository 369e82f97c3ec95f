"""This wraps a checkpoint's tokenizer, chat template and end tokens."""

from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer

from runtime.errors import RequestError, UserError
from runtime.models.checkpoint import Checkpoint

Messages = list[dict[str, Any]]


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._name = checkpoint.name
        if not any(
            (checkpoint.folder / file).is_file()
            for file in ("tokenizer.json", "tokenizer.model", "vocab.json")
        ):
            raise UserError(f"{checkpoint.name} has no tokenizer; add its tokenizer.json.")
        self._loaded: Any = AutoTokenizer.from_pretrained(checkpoint.folder)
        self.backend = self._loaded.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        generation = checkpoint.read_json("generation_config.json")
        stated = [generation.get("eos_token_id"), checkpoint.config.get("eos_token_id")]
        self.end_tokens = frozenset(
            token
            for tokens in (*stated, self._loaded.eos_token_id)
            for token in (tokens if isinstance(tokens, list) else [tokens])
            if token is not None
        )

    @property
    def chats(self) -> bool:
        return bool(self._loaded.chat_template)

    @property
    def size(self) -> int:
        return self.backend.get_vocab_size()

    def encode(self, text: str, special: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError("The prompt holds a lone UTF-16 surrogate.", "prompt") from error
        # The batch call releases the GIL, so a long prompt does not stall the engine's thread.
        return self.backend.encode_batch_fast([text], add_special_tokens=special)[0].ids

    def encode_chat(self, messages: Messages) -> list[int]:
        if not self.chats:
            raise RequestError(f"{self._name} has no chat template; send plain text.", "messages")
        try:
            text = self._loaded.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
        except TemplateError as error:
            raise RequestError(f"The chat template refused: {error}.", "messages") from error
        return self.encode(text, special=False)

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        return self.backend.decode(list(tokens), skip_special_tokens=not special)

    def require_same(self, draft: "Tokenizer") -> None:
        """Refuse a draft whose ids mean other text. Its added tokens may differ: a draft that
        misreads one only guesses badly."""
        ours, theirs = (t.backend.get_vocab(with_added_tokens=False) for t in (self, draft))
        if ours != theirs:
            raise UserError(
                f"{draft._name} cannot draft for {self._name}: their tokenizers differ. Use a "
                "smaller model of the same family, or `ngram`."
            )
