"""What a study learns from its engine before it asks anything of it."""

from dataclasses import dataclass

from runtime.config import EngineConfig


@dataclass
class Facts:
    base: EngineConfig  # no speculation, and whatever the engine chose for itself
    hardware: str
    revisions: dict[str, str]
    versions: dict[str, str]
