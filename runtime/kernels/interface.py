"""The kernels of every device provide these operations. `reference.py` defines their results."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

# A backend's own array type. Activations, batches and the KV cache cross into it with `adopt`.
Array = Any
Matrix = Any


class Batch(NamedTuple):
    """A batch holds the rows of one forward pass. Each entry, or sequence, has consecutive rows.

    All arrays but `tree_mask` are int32. Rows past `starts[-1]` are padding: they write no KV, and
    their outputs mean nothing.
    """

    tokens: Array  # [rows]
    positions: Array  # [rows], for RoPE
    slot_mapping: Array  # [rows]: block * BLOCK_TOKENS + offset to write KV to, or -1
    starts: Array  # [entries + 1]: each entry's first row
    context: Array  # [entries]: keys that the entry's last row sees, itself included
    tables: Array  # [entries, blocks]
    # [rows] int64. Bit j hides the key j + 1 places before the row's own, which makes trees of
    # rows. All zero for a chain.
    tree_mask: Array
    longest: int  # no entry has more rows


class Distribution(NamedTuple):
    """Each row is softmax(logits / temperature), over the tokens whose logit reaches `cutoff`."""

    logits: Tensor  # [rows, vocabulary]
    temperature: Tensor  # [rows]; 0 is greedy
    cutoff: Tensor  # [rows]


class Kernels(Protocol):
    """No operation of a GPU's fast kernels reads a value on the host.

    The KV cache is [blocks, layers, 2, kv heads, BLOCK_TOKENS, head size], and each device may lay
    out the last two dimensions as it likes.
    """

    device: torch.device
    dtype: torch.dtype  # of the KV cache
    compute_dtype: torch.dtype  # of activations
    compiled: set[Any]  # the kernels that were compiled when they were first launched

    def adopt(self, tensor: Tensor) -> Array: ...

    def release(self, array: Array) -> Tensor: ...

    def pack(
        self, parts: Sequence[Tensor], bias: Tensor | None = None, int8: bool = False
    ) -> Matrix:
        """Stack weights [outputs, inputs] for `linear` and `embed`. The result has `nbytes`."""

    def bind(self, function: Callable[..., Array], layers: Sequence[Any]) -> Callable[..., Array]:
        """Return `function` with these kernels and `layers` as its first arguments.

        A device may compile it, so it must be in the part of Python that numba takes.
        """

    def embed(self, table: Matrix, tokens: Array) -> Array: ...

    def linear(self, x: Array, matrix: Matrix) -> Array: ...

    def add_rms_norm(
        self, residual: Array, update: Array | None, weight: Array, eps: float
    ) -> Array:
        """Add `update` to `residual` in place, and return the sum normalised."""

    def rope_store(
        self,
        qkv: Array,
        rotation: Array,
        norms: Array | None,
        eps: float,
        cache: Array,
        layer: int,
        batch: Batch,
    ) -> Array:
        """Rotate queries and keys, write keys and values, and return queries [rows, heads, size].

        `rotation` is [rows, 2, size / 2], cosines then sines, in fp32. `norms` is [2, size], the
        RMSNorm weights for each query head and each key head.
        """

    def attention(self, queries: Array, cache: Array, layer: int, batch: Batch) -> Array: ...

    def move(self, cache: Array, sources: Tensor, destinations: Tensor) -> None:
        """Copy every layer's keys and values from slot to slot.

        A slot that one move writes must not be read by a later one.
        """

    def keep_rows(self, x: Array, wanted: Array) -> Array:
        """Return the `wanted` rows, which must be in rising order. This may overwrite `x`."""

    def gated(self, gate_up: Array) -> Array: ...

    def cutoff(self, logits: Tensor, settings: Tensor) -> Tensor:
        """Return the lowest logit that survives the filters. Ties survive together.

        `settings` is [rows, 4]: temperature, top_k, top_p and min_p.
        """

    def pick(self, rows: Distribution, seeds: Tensor, positions: Tensor) -> Tensor:
        """Return each row's best token after Gumbel noise, as int32. A NaN gives NAN_TOKEN."""

    def best_options(
        self, rows: Distribution, seeds: Tensor, positions: Tensor, sampled: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the log confidence in each row's OPTIONS best tokens, and those tokens.

        If any row is `sampled`, tokens are ranked under the noise that `pick` would add.
        """

    def log_mass(self, rows: Distribution) -> Tensor:
        """Return the log of each row's normaliser. Temperatures must be above 0."""

    def pick_residual(
        self,
        target: Distribution,
        draft: Distribution,
        offsets: Tensor,
        seeds: Tensor,
        positions: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Sample from max(a - b, 0), and return its total as well.

        a and b are exp(logits / temperature + offset) of the survivors in `target` and `draft`,
        and `offsets` is [rows, 2]. Where rounding leaves nothing, the target decides alone.
        """
