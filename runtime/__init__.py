"""This package is a speculative decoding engine. Importing it does not import torch."""

from importlib import import_module
from typing import Any

_HOMES = {
    "AsyncEngine": "runtime.async_engine",
    "Completion": "runtime.completion",
    "Engine": "runtime.engine",
    "EngineConfig": "runtime.config",
    "SamplingParams": "runtime.params",
    "UserError": "runtime.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'runtime' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
