"""The library holds one target and its drafts, and loads each of them once."""

from concurrent.futures import Future
from pathlib import Path

import psutil
import torch

from runtime.config import Deployment
from runtime.errors import BudgetError, RankError, UserError
from runtime.kernels import choose_kernels
from runtime.kernels.check import Case, check_kernels
from runtime.kernels.reference import ReferenceKernels
from runtime.models.architecture import Architecture
from runtime.models.checkpoint import Checkpoint
from runtime.models.tokenizer import Tokenizer
from runtime.models.transformer import Transformer
from runtime.models.weights import WeightSource, stored_weights
from runtime.parallel.follower import ShardSpec
from runtime.parallel.leader import Leader
from runtime.proposers.registry import proposer_for
from runtime.units import round_size


def choose_device(wanted: str) -> torch.device:
    if wanted == "cuda" and not torch.cuda.is_available():
        raise UserError("`device` is cuda, but torch finds no CUDA device. Use `device: auto`.")
    return torch.device("cuda" if wanted != "cpu" and torch.cuda.is_available() else "cpu")


class ModelLibrary:
    """The constructor and `check_draft` refuse what cannot run before they read any weights."""

    def __init__(self, deployment: Deployment, weights: WeightSource = stored_weights) -> None:
        self.deployment, self._weights = deployment, weights
        self.device = choose_device(deployment.device)
        self.checkpoints = {deployment.target: Checkpoint(deployment.target)}
        self.shape = Architecture.of(self.checkpoints[deployment.target])
        self.tokenizer = Tokenizer(self.checkpoints[deployment.target])
        self.dtype = (
            self.shape.dtype if deployment.dtype == "auto" else getattr(torch, deployment.dtype)
        )
        self._shapes = {deployment.target: self.shape}
        self.loaded: dict[str, Transformer] = {}
        self.lost: Future[RankError] = Future()  # done when a rank has died
        self.check_ranks(deployment.tensor_parallel)

    def check_ranks(self, ranks: int) -> None:
        shape, asked = self.shape, f"`tensor_parallel: {ranks}`"
        if not shape.splits_over(ranks):
            able = ", ".join(str(count) for count in range(1, 65) if shape.splits_over(count))
            raise UserError(f"{asked} does not divide the target's heads; use one of {able}.")
        if self.device.type == "cuda" and ranks > (cards := torch.cuda.device_count()):
            raise UserError(f"{asked} needs as many GPUs, and torch finds {cards}.")

    def check_draft(self, name: str) -> None:
        if proposer_for(name).needs_hidden_states or name.lower().endswith(".gguf"):
            raise UserError(
                f"The built-in runtime cannot run {name}; set `engine` to one that can."
            )
        if name not in self._shapes:
            checkpoint = Checkpoint(name)
            shape = Architecture.of(checkpoint)
            self.tokenizer.require_same(Tokenizer(checkpoint))
            self.checkpoints[name], self._shapes[name] = checkpoint, shape

    def weight_bytes(self, name: str) -> int:
        """Return the size of a model once it is loaded, if it is not quantized."""
        return self._shapes[name].parameters * self.dtype.itemsize

    def fetch(self, name: str) -> list[Path]:
        self.check_draft(name)
        return self.checkpoints[name].weight_files

    @property
    def target(self) -> Transformer:
        return self.load(self.deployment.target)

    @property
    def compiled(self) -> int:
        """This counts the GPU kernels that have been compiled or loaded."""
        return sum(len(model.kernels.compiled) for model in self.loaded.values())

    def load(self, name: str) -> Transformer:
        """Return a model, loading it if need be. A draft that is the target shares its weights."""
        if name not in self.loaded:
            self.check_draft(name)
            try:
                self.loaded[name] = self._build(name)
            except (torch.OutOfMemoryError, MemoryError) as error:
                raise BudgetError(f"{name} does not fit in the device's memory.") from error
        return self.loaded[name]

    def draft(self, name: str) -> Transformer:
        if name == self.deployment.target and self.deployment.tensor_parallel > 1:
            raise UserError("A target in shards cannot be its own draft; name a smaller model.")
        return self.load(name)

    def close(self) -> None:
        """End the other ranks now, rather than when this is collected."""
        if isinstance(target := self.loaded.pop(self.deployment.target, None), Leader):
            target.close()

    def keep_only(self, draft: str) -> None:
        for name in self.loaded.keys() - {self.deployment.target, draft}:
            del self.loaded[name]

    def _build(self, name: str) -> Transformer:
        shape, deployment = self._shapes[name], self.deployment
        kernels = choose_kernels(
            self.device, self.dtype, shape.head_size, deployment.kernels == "auto"
        )
        fast = type(kernels) is not ReferenceKernels
        can_int8 = fast and self.device.type == "cpu"
        quantization = "none" if name == deployment.target else deployment.draft_quantization
        if quantization == "int8" and not can_int8:
            raise UserError("`draft_quantization: int8` needs the fast CPU kernels; use `auto`.")
        int8 = quantization == "int8" or (
            quantization == "auto" and can_int8 and self.dtype == torch.bfloat16
        )
        read = self._weights(self.checkpoints[name], self.device)
        if self.device.type == "cpu" and self._weights is stored_weights and not int8:
            self._require_room(name)
        ranks = deployment.tensor_parallel if name == deployment.target else 1
        if fast:
            heads = shape.heads // ranks, -(-shape.kv_heads // ranks), shape.head_size
            case = Case(*heads, shape.head_norms, shape.vocabulary, int8)
            check_kernels(kernels, case.with_long_context() if self.device.type == "cuda" else case)
        if ranks > 1:
            threads = max(torch.get_num_threads() // ranks, 1)
            model = self.checkpoints[name], self._weights
            return Leader(
                ShardSpec(*model, self.device, self.dtype, fast, threads), ranks, self.lost
            )
        whole = Transformer(shape, kernels, read, int8)
        if fast and self.device.type == "cpu":
            whole.warm_up()
        return whole

    def _require_room(self, name: str) -> None:
        """Refuse a model that does not fit, as the system would end the process without a word."""
        needed = self.weight_bytes(name)
        if needed > (free := psutil.virtual_memory().available):
            raise BudgetError(
                f"{name} needs {round_size(needed)} of memory and {round_size(free)} is free. "
                "Close other programs, or use a smaller model."
            )
