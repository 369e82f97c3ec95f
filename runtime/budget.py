"""One memory budget is divided into draft weights, verify workspace and two KV pools."""

from dataclasses import dataclass

from runtime.config import EngineConfig
from runtime.errors import BudgetError
from runtime.limits import BLOCK_TOKENS
from runtime.units import round_size

# Each logit row exists as the head wrote it and as the request's parameters changed it. The ratio
# test and block verification hold the draft's row and its residual beside those.
_LOGIT_COPIES = {"coupled": 2, "synthetic": 2, "ratio": 4, "block": 4}


@dataclass(frozen=True)
class Footprint:
    """A footprint gives the sizes of a loaded model."""

    weight_bytes: int
    block_bytes: int
    vocabulary: int
    context: int


@dataclass(frozen=True)
class Capacity:
    draft_weight_bytes: int
    workspace_bytes: int
    kv_bytes: int
    target_blocks: int
    draft_blocks: int
    context: int  # the longest sequence that the model, the config and the empty pool all allow
    draft_context: int


def divide_memory(config: EngineConfig, target: Footprint, draft: Footprint | None) -> Capacity:
    assert config.memory is not None
    rows = max(config.verify_chunk, config.max_k + 1)
    workspace = rows * target.vocabulary * 4 * _LOGIT_COPIES[config.verification]
    weights = draft.weight_bytes if draft else 0
    kv_bytes = max(config.memory - weights - workspace, 0)
    if draft is None:
        target_blocks, draft_blocks = kv_bytes // target.block_bytes, 0
    elif config.draft_kv_share == "even":
        target_blocks = draft_blocks = kv_bytes // (target.block_bytes + draft.block_bytes)
    else:
        draft_blocks = int(kv_bytes * config.draft_kv_share) // draft.block_bytes
        target_blocks = (kv_bytes - draft_blocks * draft.block_bytes) // target.block_bytes
    if target_blocks < 1:
        raise BudgetError(
            f"`memory` of {round_size(config.memory)} leaves no KV block for the target: draft "
            f"weights take {round_size(weights)}, the verify workspace {round_size(workspace)} and "
            f"a block {round_size(target.block_bytes)}. Raise `memory`, or lower `verify_chunk` or "
            "`draft_kv_share`."
        )
    context = min(
        target.context, config.max_context or target.context, target_blocks * BLOCK_TOKENS
    )
    draft_context = draft.context if draft else 0
    return Capacity(
        weights, workspace, kv_bytes, target_blocks, draft_blocks, context, draft_context
    )
