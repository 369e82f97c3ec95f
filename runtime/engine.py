"""The engine joins the loaded models, one memory budget, a scheduler and a runner."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from traceback import clear_frames
from typing import Any, cast

import torch

from runtime.budget import divide_memory
from runtime.completion import Completion, OutputReader
from runtime.config import Deployment, EngineConfig
from runtime.errors import BudgetError, RequestError, UserError
from runtime.execution.memory import allocate, default_memory
from runtime.execution.profiling import time_passes, warm_up
from runtime.execution.runner import Runner
from runtime.execution.streams import CudaStream, Stream
from runtime.metrics import Metrics
from runtime.models.library import ModelLibrary
from runtime.models.tokenizer import Messages
from runtime.models.transformer import Transformer
from runtime.params import SamplingParams
from runtime.proposers.adaptive import PassCosts
from runtime.request import Request
from runtime.scheduler import Scheduler
from runtime.text import TextStream

PromptInput = str | Sequence[int] | Messages

_NEEDS_RESTART = Deployment.model_fields.keys() - {"memory", "max_batch", "max_context"}
_KEEPS_KV = ("draft", "max_batch")


@contextmanager
def _within_device() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise BudgetError(
            "The device ran out of memory; lower `memory` or a chunk size."
        ) from error


class Engine:
    """Drive an engine from one thread. Only `prepare` may be called from others."""

    def __init__(
        self,
        config: EngineConfig,
        library: ModelLibrary | None = None,
        stream: Stream | None = None,
    ) -> None:
        self.library = library or ModelLibrary(config)
        self.tokenizer, device = self.library.tokenizer, self.library.device
        # The reference kernels read values on the host, and so does a target with other ranks.
        graphs = device.type == "cuda" and config.kernels == "auto" and config.tensor_parallel == 1
        self.stream = stream or (CudaStream if graphs else Stream)(device)
        self._timed: dict[str, PassCosts] = {}
        draft, target = self._load_draft(config), self.library.target
        with _within_device():
            self._default_memory = config.memory or default_memory(config, target, draft)
            self.config = config.replace(memory=self._default_memory)
            capacity = divide_memory(
                self.config, target.footprint, draft.footprint if draft else None
            )
            self.arena = allocate(capacity.kv_bytes, device)
            runner = Runner(self.config, capacity, target, draft, self.arena, self.stream)
            if self.stream.overlaps:
                warm_up(runner, self.config, capacity)
        costs = self._pass_costs(self.config, draft)
        self.scheduler = Scheduler(self.config, capacity, time, runner, self.stream.overlaps, costs)
        self.scheduler.on_finish.append(self._learn)
        self.metrics = Metrics(self.scheduler, config.target)

    def generate(
        self, prompts: Sequence[PromptInput], params: SamplingParams | Sequence[SamplingParams]
    ) -> list[Completion]:
        """Answer every prompt, in one continuous batch."""
        if isinstance(prompts, str):
            raise RequestError("`prompts` is a list; put a single prompt in one.", "prompts")
        each = [params] * len(prompts) if isinstance(params, SamplingParams) else params
        readers = [self.prepare(*pair) for pair in zip(prompts, each, strict=True)]
        try:
            for reader in readers:
                self.scheduler.add(reader.request)
            while self.scheduler.busy:
                self.step()
        finally:
            self.abort_all()
        return [reader.take() for reader in readers]

    def prepare(
        self, prompt: PromptInput, params: SamplingParams, salt: str | None = None
    ) -> OutputReader:
        """Check a request and make it ready for `scheduler.add`. Requests share cached
        prefixes only with those of the same `salt`."""
        reader = self.request(self.encode(prompt), params, salt)
        reader.request.fit(self.scheduler.capacity.context)
        return reader

    def request(
        self, tokens: list[int], params: SamplingParams, salt: str | None = None
    ) -> OutputReader:
        """Do as `prepare` does, but leave it to `scheduler.add` to refuse a long request."""
        vocabulary = self.library.shape.vocabulary
        named = {
            "prompt": tokens,
            "logit_bias": params.logit_bias,
            "stop_token_ids": params.stop_token_ids,
        }
        for name, ids in named.items():
            if ids and not 0 <= min(ids) <= max(ids) < vocabulary:
                raise RequestError(f"`{name}` has a token id outside 0 to {vocabulary - 1}.", name)
        ends = () if params.ignore_eos else self.tokenizer.end_tokens
        stop_ids = frozenset(t for t in (*ends, *params.stop_token_ids) if 0 <= t < vocabulary)
        text = TextStream(self.tokenizer.decode, tokens, params, stop_ids)
        request = Request(tokens, params, stop_ids, watch=text, salt=(salt or "").encode())
        return OutputReader(request, text)

    def encode(self, prompt: Any) -> list[int]:
        """Return a prompt's tokens. Only messages go through the chat template."""
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt)
        if prompt and isinstance(prompt[0], dict):
            return self.tokenizer.encode_chat(prompt)
        return list(prompt)

    def step(self) -> None:
        """Run one step.

        If the device fails, the running requests fail and the waiting ones stay.
        """
        try:
            with _within_device():
                self.scheduler.step()
        except Exception:
            for request in list(self.scheduler.running):
                self.scheduler.abort(request, "error")
            self.scheduler.target_pool.reset()
            self.scheduler.draft_pool.reset()
            raise

    def use_idle_time(self) -> bool:
        """Do a few milliseconds of work for later requests. Return False if there is none left."""
        pools = self.scheduler.target_pool, self.scheduler.draft_pool
        return cast(Runner, self.scheduler.executor).map_block([pool.ever_used for pool in pools])

    def abort_all(self) -> None:
        for request in (*self.scheduler.waiting, *self.scheduler.running):
            self.scheduler.abort(request)
        self.scheduler.drain()

    def reconfigure(self, config: EngineConfig, keep_drafts: bool = True) -> None:
        """Apply `config` between steps, reloading no weights. If it raises, the old one stands.

        Running requests go on; if the pools change size, they are recomputed. Unless `keep_drafts`,
        draft models that `config` does not use are unloaded.
        """
        for key in sorted(_NEEDS_RESTART):
            if getattr(config, key) != getattr(self.config, key):
                raise UserError(f"`{key}` cannot change on a loaded engine; restart it.")
        config = config.replace(memory=config.memory or self._default_memory)
        if config.proposer.needs_kv:
            self.library.check_draft(config.draft)
        loads = config.proposer.needs_kv and config.draft not in self.library.loaded
        self.scheduler.drain()
        if loads:
            self._release_arena()  # The pools may fill the card, and the draft needs room.
        try:
            self._apply(config, keep_drafts)
        except Exception as error:
            for failure in filter(None, (error, error.__cause__)):
                clear_frames(failure.__traceback__)  # They hold the new weights.
            self._apply(self.config, keep_drafts and not loads)
            raise

    def _learn(self, request: Request) -> None:
        cast(Runner, self.scheduler.executor).learn(request)

    def _load_draft(self, config: EngineConfig) -> Transformer | None:
        return self.library.draft(config.draft) if config.proposer.needs_kv else None

    def _pass_costs(self, config: EngineConfig, draft: Transformer | None) -> PassCosts | None:
        if config.k == "auto" and config.draft not in self._timed:
            self._timed[config.draft] = time_passes(config, self.library.target, draft, self.stream)
        return self._timed.get(config.draft)

    def _apply(self, config: EngineConfig, keep_drafts: bool) -> None:
        library, scheduler = self.library, self.scheduler
        if not keep_drafts:
            library.keep_only(config.draft)
        draft = self._load_draft(config)
        capacity = divide_memory(
            config, library.target.footprint, draft.footprint if draft else None
        )
        requests = (*scheduler.running, *scheduler.waiting)
        for request in requests:
            params = request.params
            promised = len(request.prompt) + (params.max_tokens or params.min_tokens)
            if max(promised, len(request.tokens) + 1) > capacity.context:
                raise BudgetError("A request in progress would no longer fit; try again later.")
        same = all(getattr(config, key) == getattr(self.config, key) for key in _KEEPS_KV)
        keep_kv = same and capacity == scheduler.capacity
        self.stream.make_room()
        with _within_device():
            scheduler.pass_costs = self._pass_costs(config, draft)
            if capacity.kv_bytes != len(self.arena):
                self._release_arena()
                self.arena, keep_kv = allocate(capacity.kv_bytes, library.device), False
            runner = Runner(config, capacity, library.target, draft, self.arena, self.stream)
        scheduler.configure(config, capacity, runner, keep_kv)
        self.config = config
        for request in requests:
            request.max_length = request.fit(capacity.context)

    def _release_arena(self) -> None:
        self.scheduler.detach()
        self.arena = self.arena.new_empty(0)
