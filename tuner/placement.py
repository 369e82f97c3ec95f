"""The part of a study file that says what it runs on."""

import shlex
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator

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


class Cluster(Settings):
    """What each Ray worker takes, and how many there are at most. Left out, the nodes decide."""

    cores: int | None = Field(default=None, ge=1, le=1024)
    gpus: int | None = Field(default=None, ge=0, le=64)
    workers: int | None = Field(default=None, ge=1, le=1024)


class EngineChoice(Settings):
    name: Annotated[
        Literal["builtin", "vllm", "aphrodite", "sglang", "llama.cpp"],
        BeforeValidator(lambda name: _SPELLINGS.get(name, name) if isinstance(name, str) else name),
        Lowered,
    ] = "builtin"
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
    def _check_outside(self) -> Self:
        if not self.outside and (self.command or self.base or self.flags or self.devices):
            raise ValueError("give the `name` of the engine that these keys are for")
        return self

    @property
    def outside(self) -> bool:
        return self.name != "builtin"

    def located(self, find: Callable[[str], str]) -> Self:
        """With `find` applied to its paths. A bare program name is left for PATH to find."""
        command = list(self.command)
        if command and "/" in command[0]:
            command[0] = find(command[0])
        return self.replace(command=command, base=self.base and find(self.base))
