"""A study folder keeps all that a study has learnt, as files that are each replaced whole."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from runtime.config import EngineConfig
from runtime.errors import UserError
from runtime.settings import explain
from tuner.storage.files import replace_file, yaml_text
from tuner.storage.result import Result
from tuner.storage.status import STATUS_FILE, Status

TUNED = "tuned.yaml"


_adapter: Callable[[Any], TypeAdapter] = cache(TypeAdapter)


def fingerprint(*parts: Any) -> str:
    return hashlib.sha256(to_json(parts)).hexdigest()[:16]


def study_file(study: str, name: str) -> str:
    """Return where a folder keeps the file `name` of one of the studies that ran in it."""
    return f"studies/{study}/{name}"


class StudyFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.database = path / "study.db"
        self.tuned = path / TUNED

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder. The operating system lifts the lock when its holder dies."""
        lock = FileLock(self.path / ".lock", blocking=False)
        try:
            # Records hold prompts, so a folder that we make is its owner's alone.
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            lock.acquire()
        except Timeout as error:
            raise UserError(
                f"Another `tuner run` is using {self.path}. Wait for it, or choose another --out."
            ) from error
        except OSError as error:
            raise UserError(
                f"Cannot use {self.path}: {error.strerror}. Choose another --out."
            ) from error
        try:
            yield
        finally:
            lock.release()

    def write(self, name: str, kind: Any, value: Any, indent: int | None = None) -> None:
        """Write a value as JSON.

        Files in subfolders may hold prompts or keys, so they are private.
        """
        replace_file(self.path / name, _adapter(kind).dump_json(value, indent=indent), "/" in name)

    def read[T](self, name: str, kind: type[T]) -> T | None:
        """Return a stored value, or None if it is not there yet."""
        path = self.path / name
        try:
            return _adapter(kind).validate_json(path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from error
        except ValidationError as error:
            key, message = explain(error)
            if key == "format_version":
                raise UserError(f"{path}: {message}.") from error
            raise UserError(
                f"{path} is damaged or incomplete. Delete it and run the study again."
            ) from error

    def cached[T](self, name: str, kind: type[T], compute: Callable[[], T]) -> T:
        value = self.read(name, kind)
        if value is None:
            self.write(name, kind, value := compute())
        return value

    def status(self) -> Status | None:
        return self.read(STATUS_FILE, Status)

    def result(self) -> Result | None:
        return self.read("result.json", Result)

    def publish(self, result: Result, comment: str) -> None:
        """Write the result and its config. Each study also keeps its own copy of its result."""
        config = EngineConfig.parse(result.best).as_dict()
        self.write(study_file(result.study, "result.json"), Result, result, indent=2)
        replace_file(self.tuned, yaml_text(config, comment).encode())
        self.write("result.json", Result, result, indent=2)
