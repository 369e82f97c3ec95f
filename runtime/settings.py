"""Settings are written by hand, so they are frozen, validated and explained when wrong."""

import difflib
import re
import reprlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self

import chardet
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from ruamel.yaml import YAML, YAMLError

from runtime.errors import UserError

MAX_SETTINGS_BYTES = 256 * 1024
_ENCODING_SAMPLE_BYTES = 1 << 20

Lowered = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


def user_path(name: str, folder: Path = Path()) -> Path:
    """Return a typed path, counted from `folder`, or refuse one that the system cannot take."""
    try:
        path = folder / Path(name).expanduser()
        with suppress(FileNotFoundError, NotADirectoryError):
            path.stat()
    except (OSError, ValueError, RuntimeError) as error:
        cause = str(getattr(error, "strerror", error)).rstrip(".")
        raise UserError(f"Cannot use {reprlib.repr(name)} as a path: {cause}.") from error
    return path


def open_text(path: Path) -> IO[str]:
    """Open a user's text file in whichever encoding it was saved."""
    try:
        with path.open("rb") as file:
            sample = file.read(_ENCODING_SAMPLE_BYTES)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    encoding = chardet.detect(sample, max_bytes=_ENCODING_SAMPLE_BYTES)["encoding"]
    if encoding is None:
        raise UserError(f"{path} is not a text file.")
    return path.open(
        encoding="utf-8" if encoding == "ascii" or not sample else encoding, newline=""
    )


def read_text(path: Path) -> str:
    """Return a settings file's text, with Unix line ends."""
    with open_text(path) as file:
        if path.stat().st_size > MAX_SETTINGS_BYTES:
            raise UserError(f"{path} is over the limit of 256 KiB for a settings file.")
        try:
            return re.sub(r"\r\n?", "\n", file.read())
        except UnicodeError as error:
            raise UserError(f"{path} is not a text file: {error}.") from error


def read_yaml(path: Path) -> dict[Any, Any]:
    try:
        data = YAML(typ="safe", pure=True).load(read_text(path))
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply.") from error
    except (YAMLError, ValueError, TypeError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or error
        raise UserError(f"{path}{line}: not valid YAML: {problem}.") from error
    if not isinstance(data, dict):
        raise UserError(f"{path} must hold `key: value` lines, with a space after each colon.")
    return data


def write_yaml(data: Any, stream: IO[str]) -> None:
    yaml = YAML()
    yaml.width, yaml.allow_unicode = 4096, False  # unescaped, U+0085 would read back as a space
    yaml.dump(data, stream)


def plain_key(key: object) -> str:
    """Turn `Max-Tokens` and `max tokens` into `max_tokens`."""
    return re.sub(r"[\s_-]+", "_", str(key).strip().lower())


def suggest(word: str, choices: Iterable[str]) -> str:
    known = list(choices)
    close = difflib.get_close_matches(word, known, 1)
    return f"did you mean `{close[0]}`?" if close else f"use one of {', '.join(known)}"


def explain(error: ValidationError) -> tuple[str, str]:
    """Return the key at fault and what is wrong with it, for the first mistake."""
    first = error.errors()[0]
    key = ".".join(part for part in first["loc"] if isinstance(part, str) and part.isidentifier())
    if first["type"] == "missing":
        return key, f"`{key}` is missing; add it"
    message = first["msg"].removeprefix("Value error, ").replace("Input should be", "must be")
    if first["type"] == "value_error" and isinstance(first["input"], dict):
        return key, f"`{key}`: {message}" if key else message
    return key, f"`{key}`: {message} (got {reprlib.repr(first['input'])})"


class Settings(BaseModel):
    """Keys may be in any letter case. An empty key keeps its default, and an unknown one fails."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _tidy_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        tidy: dict[str, Any] = {}
        for key, value in data.items():
            name = plain_key(key)
            if name not in cls.model_fields:
                raise ValueError(f"unknown key `{key}`; {suggest(name, cls.model_fields)}")
            if name in tidy:
                raise ValueError(f"`{name}` is given twice; keep one")
            tidy[name] = value
        return {name: value for name, value in tidy.items() if value is not None}

    @classmethod
    def parse(cls, data: Any, source: object = "Settings") -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise UserError(f"{source}: {explain(error)[1]}") from error

    def replace(self, **changes: Any) -> Self:
        return self.parse({**dict(self), **changes})
