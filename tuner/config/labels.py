"""These short names stand for models and configs in messages, charts and file names."""

from runtime.config import EngineConfig


def short_name(model: str) -> str:
    return model.rstrip("/").rpartition("/")[2] or model


def label(config: EngineConfig) -> str:
    if not config.speculates:
        parts = ["no speculation"]
    else:
        parts = [short_name(config.draft), f"k = {config.k}"]
        if config.tree_depth:
            parts.append(f"tree of depth {config.tree_depth}")
        if config.copy_from:
            parts.append(f"copying from a match of {config.copy_from}")
        if config.verification != "coupled":
            parts.append(f"{config.verification} verification")
    if config.tensor_parallel > 1:
        parts.append(f"on {config.tensor_parallel} ranks")
    return ", ".join(parts)
