"""This compares fast kernels with the reference on ragged random inputs, on the actual device."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import torch
from torch import Tensor

from runtime.errors import UserError
from runtime.kernels.interface import Batch, Distribution, Kernels
from runtime.kernels.reference import ReferenceKernels
from runtime.limits import BLOCK_TOKENS

_EPS = 1e-5
_LAYERS = 2


class Case(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    head_norms: bool
    vocabulary: int
    int8: bool = False
    # For each entry: tokens already cached, and rows in the pass under test.
    entries: tuple[tuple[int, int], ...] = ((70, 1), (0, 19), (5, 0), (33, 6))
    seed: int = 0

    def with_long_context(self) -> Self:
        """Add an entry so long that a GPU reads it in tall tiles, and then splits it."""
        return self._replace(entries=(*self.entries, (600, 2)))


def check_kernels(kernels: Kernels, case: Case) -> None:
    reference = ReferenceKernels(kernels.device, torch.float32)
    tolerance = max(4 * torch.finfo(kernels.dtype).eps, 1e-4)
    results = zip(_run(kernels, kernels, case), _run(reference, kernels, case), strict=True)
    for (name, got), (_, wanted) in results:
        slack = tolerance if got.is_floating_point() else 0
        if not torch.allclose(got.double(), wanted.double(), slack, slack):
            raise UserError(
                f"The {name} kernel disagrees with its reference on this device. Set "
                "`kernels: reference` to run without it, and please report this."
            )


def _run(kernels: Kernels, tested: Kernels, case: Case) -> Iterator[tuple[str, Tensor]]:
    """Return every kernel's output, for inputs that the tested kernels' types hold exactly."""
    generator = torch.Generator().manual_seed(case.seed)
    device, adopt, release = kernels.device, kernels.adopt, kernels.release

    def random(*shape: int, scale: float = 1) -> Tensor:
        values = (torch.randn(shape, generator=generator) * scale).to(tested.dtype)
        return values.to(device, kernels.compute_dtype)

    width = 72
    weight = random(100, width, scale=30).round().clamp(-127, 127)
    weight[:, 0] = 127  # so that int8 holds it exactly
    matrix = kernels.pack(
        (weight / 512).to(tested.dtype).split(41), random(100), case.int8 and kernels is tested
    )
    for count in (1, 15):
        yield "linear", release(kernels.linear(adopt(random(count, width)), matrix))
    tokens = torch.tensor([99, 0, 17], dtype=torch.int32, device=device)
    yield "embedding", release(kernels.embed(matrix, adopt(tokens)))
    residual = adopt(random(3, width))
    normed = kernels.add_rms_norm(residual, adopt(random(3, width)), adopt(random(width)), _EPS)
    yield "RMSNorm", torch.cat([release(normed), release(residual)])
    yield "gated activation", release(kernels.gated(adopt(random(3, 2 * width, scale=3))))

    cached, fresh = torch.tensor(case.entries).T
    blocks = int((cached + fresh).max()) // BLOCK_TOKENS + 1
    tables = torch.randperm(len(cached) * blocks, generator=generator).view(-1, blocks)
    shape = tables.numel(), _LAYERS, 2, case.kv_heads, BLOCK_TOKENS, case.head_size
    cache = adopt(torch.full(shape, torch.nan, dtype=kernels.dtype, device=device))
    norms = adopt(random(2, case.head_size, scale=0.1) + 1) if case.head_norms else None
    for first, counts in ((cached * 0, cached), (cached, fresh)):
        if not (live := int(counts.sum())):
            continue
        tensors = _ragged_batch(first, counts, tables, generator)
        batch = Batch._make([*(adopt(x.to(device)) for x in tensors), int(counts.max())])
        qkv = random(len(batch.slot_mapping), (case.heads + 2 * case.kv_heads) * case.head_size)
        angles = random(len(qkv), case.head_size // 2, scale=3).float()
        rotation = adopt(torch.stack([angles.cos(), angles.sin()], 1))
        queries = kernels.rope_store(adopt(qkv), rotation, norms, _EPS, cache, 1, batch)
        yield "RoPE", release(queries)[:live]
        yield "attention", release(kernels.attention(queries, cache, 1, batch))[:live]
    written = tensors[2][:live].long().to(device)
    kernels.move(cache, written[-1:], written[:1])
    yield "KV move", release(kernels.attention(queries, cache, 1, batch))[:live]

    filters = [[0, 0, 1, 0], [1, 0, 1, 0], [0.7, 9, 1, 0], [0.5, 0, 0.8, 0], [1.3, 50, 0.9, 0.02]]
    settings = torch.tensor(filters, device=device)
    seeds = torch.randint(2**32, (len(filters),), generator=generator).to(device)
    positions = torch.arange(len(filters), dtype=torch.int32, device=device) * 1000
    logits, other = (random(len(filters), case.vocabulary, scale=4) for _ in range(2))
    rows = Distribution(logits, settings[:, 0], kernels.cutoff(logits, settings))
    yield "top-k and top-p", (logits >= rows.cutoff[:, None]).sum(-1)
    spoiled = logits.clone()
    spoiled[1, -1] = torch.nan
    for variant in (logits, spoiled):
        yield "sampling", kernels.pick(rows._replace(logits=variant), seeds, positions)
    confidence, options = kernels.best_options(rows, seeds, positions, True)
    yield "tree", confidence
    yield "tree", options[:, 0]
    target = rows._replace(temperature=rows.temperature.clamp(min=0.5))
    draft = target._replace(logits=other, cutoff=kernels.cutoff(other, settings))
    offsets = -torch.stack([kernels.log_mass(target), kernels.log_mass(draft)], 1)
    yield "normaliser", offsets
    for result in kernels.pick_residual(target, draft, offsets, seeds, positions):
        yield "residual sampling", result


def _ragged_batch(
    first: Tensor, counts: Tensor, tables: Tensor, generator: torch.Generator
) -> list[Tensor]:
    """Return a Batch's tensors, with two rows of padding and random trees among the rows."""
    starts = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
    entry = torch.arange(len(counts)).repeat_interleave(counts)
    positions = first[entry] + torch.arange(len(entry)) - starts[entry]
    slot_mapping = (
        tables[entry, positions // BLOCK_TOKENS] * BLOCK_TOKENS + positions % BLOCK_TOKENS
    )
    slot_mapping = torch.cat([slot_mapping, torch.tensor([-1, -1])])
    unused = torch.zeros_like(slot_mapping)
    tree_mask = torch.randint(2**62, slot_mapping.shape, generator=generator)
    return [
        *(x.int() for x in (unused, unused, slot_mapping, starts, first + counts, tables)),
        tree_mask,
    ]
