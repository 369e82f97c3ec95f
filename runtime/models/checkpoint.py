"""A checkpoint is a model's files, in a folder or on the Hugging Face hub. No torch is imported."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from runtime.errors import UserError
from runtime.settings import user_path

_SMALL_FILES = ["*.json", "*.jinja", "tokenizer.model", "merges.txt"]
_INDEX = "model.safetensors.index.json"


class _Silent(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "disable": True})


class Checkpoint:
    """Opening a checkpoint fetches its config and tokenizer, but not yet its weights."""

    def __init__(self, name: str) -> None:
        self.name = name
        local = user_path(name)
        self.on_hub = not local.is_dir()
        self.folder = self._download(_SMALL_FILES) if self.on_hub else local
        if not (self.folder / "config.json").is_file():
            raise UserError(f"{name} has no config.json, so it is not a transformers checkpoint.")
        self.config = self.read_json("config.json")

    def read_json(self, file: str) -> dict[str, Any]:
        """Return the file's content, or an empty dict if the checkpoint has no such file."""
        path = self.folder / file
        try:
            return json.loads(path.read_bytes()) if path.is_file() else {}
        except ValueError as error:
            raise UserError(f"{self.name}: {file} is not valid JSON: {error}.") from error

    @cached_property
    def revision(self) -> str:
        """This is the hub's commit, or for a folder a hash that changes when its files do."""
        if self.on_hub:
            return self.folder.name
        files = sorted(path for path in self.folder.iterdir() if path.is_file())
        stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
        return hashlib.sha256(repr(stamps).encode()).hexdigest()[:40]

    @cached_property
    def _weight_names(self) -> list[str]:
        shards = self.read_json(_INDEX).get("weight_map", {"": "model.safetensors"})
        return sorted(set(shards.values()))

    def _missing(self) -> list[str]:
        return [name for name in self._weight_names if not (self.folder / name).is_file()]

    def missing_bytes(self) -> int:
        """Return how much `weight_files` would download."""
        missing = self._missing() if self.on_hub else []
        urls = (hf_hub_url(self.name, name, revision=self.revision) for name in missing)
        with self._explaining():
            return sum(get_hf_file_metadata(url).size or 0 for url in urls)

    @cached_property
    def weight_files(self) -> list[Path]:
        if self.on_hub and self._missing():
            self._download(self._weight_names, self.revision)
        if missing := self._missing():
            raise UserError(
                f"{self.name} lacks {missing[0]}; weights must be in safetensors format."
            )
        return [self.folder / name for name in self._weight_names]

    def _download(self, patterns: list[str], revision: str | None = None) -> Path:
        bars: Any = _Silent if patterns is _SMALL_FILES else None
        options = {"revision": revision, "allow_patterns": patterns, "tqdm_class": bars}
        with self._explaining():
            return Path(snapshot_download(self.name, **options))

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        name = self.name
        try:
            yield
        except errors.GatedRepoError as error:
            raise UserError(
                f"{name} is gated. Accept its terms on its model page, then run `hf auth login`."
            ) from error
        except (errors.HFValidationError, errors.RepositoryNotFoundError) as error:
            raise UserError(
                f"{name} is neither a folder nor a model on the Hugging Face hub. Check its "
                "spelling, or run `hf auth login` if it is private."
            ) from error
        # HTTPError is that of whichever HTTP library this release of the hub's client uses.
        except (errors.HTTPError, errors.LocalEntryNotFoundError, ConnectionError) as error:
            raise UserError(
                f"{name} is not a folder, is not cached, and the Hugging Face hub did not provide "
                "it. Check its spelling and the network, or name a local folder."
            ) from error
        except OSError as error:
            raise UserError(
                f"Cannot store {name}: {error.strerror or error}. Make room, or set HF_HOME to "
                "another folder."
            ) from error
