"""These sections of a study file say what the study runs on."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Final, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from runtime.config import KNOBS
from runtime.settings import Lowered, Settings
from runtime.units import Duration

_SPELLINGS = dict.fromkeys(("llama-server", "llama_cpp", "llama-cpp", "llamacpp"), "llama.cpp")


def _words(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else value


def _numbers(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else str(value).replace(",", " ").split()


def _choices(flags: Any) -> Any:
    if not isinstance(flags, dict):
        return flags
    listed = (value if isinstance(value, list | tuple) else [value] for value in flags.values())
    return {str(name).removeprefix("--"): each for name, each in zip(flags, listed, strict=True)}


@dataclass(frozen=True)
class EngineTraits:
    """These properties of an engine are known before it is started."""

    knobs: tuple[str, ...]  # A study can tune these on it.
    default_budget: float  # A study takes at most this many seconds, unless it sets `budget`.
    has_config_file: bool  # It is started from a command and a file, which the user may give.


BUILTIN: Final = "builtin"
_TRAITS = {BUILTIN: EngineTraits(KNOBS, 300, False)}
_USUAL_TRAITS = EngineTraits(("draft", "k", "prefill_chunk"), 1800, True)


def traits_of(engine: str) -> EngineTraits:
    return _TRAITS.get(engine, _USUAL_TRAITS)


class ClusterSettings(Settings):
    """This says what each Ray worker takes. The nodes decide whatever is left out."""

    cores: int | None = Field(default=None, ge=1, le=1024)
    gpus: int | None = Field(default=None, ge=0, le=64)
    workers: int | None = Field(default=None, ge=1, le=1024)


class EngineSettings(Settings):
    name: Annotated[
        Literal["builtin", "vllm", "aphrodite", "sglang", "llama.cpp"],
        BeforeValidator(lambda name: _SPELLINGS.get(name, name) if isinstance(name, str) else name),
        Lowered,
    ] = BUILTIN
    command: Annotated[tuple[str, ...], BeforeValidator(_words)] = ()
    base: str | None = None
    # Each flag's values. Every launch takes the first, but those that try another.
    flags: Annotated[
        dict[str, Annotated[list[JsonValue], Field(min_length=1)]], BeforeValidator(_choices)
    ] = Field(default_factory=dict)
    devices: Annotated[tuple[Annotated[int, Field(ge=0)], ...], BeforeValidator(_numbers)] = ()
    timeout: Duration = 600
    launches: int = Field(default=12, ge=4, le=100)

    @model_validator(mode="after")
    def _check_launch_keys(self) -> Self:
        launch_keys = self.command or self.base or self.flags or self.devices
        if launch_keys and not self.traits.has_config_file:
            raise ValueError("give the `name` of the engine that these keys are for")
        return self

    @property
    def traits(self) -> EngineTraits:
        return traits_of(self.name)

    def located(self, find: Callable[[str], str]) -> Self:
        """Return a copy with `find` applied to its paths. A bare program name is left to PATH."""
        command = list(self.command)
        if command and "/" in command[0]:
            command[0] = find(command[0])
        return self.replace(command=command, base=self.base and find(self.base))
