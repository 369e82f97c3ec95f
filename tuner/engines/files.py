"""An engine's config file is written anew, or is the user's with only the tuned keys changed."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from runtime.config import EngineConfig
from runtime.errors import UserError
from tuner.engines import LAUNCHABLE
from tuner.engines.adapter import Adapter, Export, Launchable, Options
from tuner.storage.folder import study_file
from tuner.storage.snapshot import Snapshot

_SECRET = re.compile(r"(api|access)-key$|(hf|auth)-token$|^-hft$|password|secret")
_HIDDEN = "********"
BASE_FILE = "base.json"  # where a study keeps its BaseFile


def fresh_file(adapter: Adapter, export: Export, comment: str) -> str:
    config = export.config
    options = adapter.deployment(
        export, min(config.max_batch, adapter.max_batch or config.max_batch)
    )
    options |= adapter.chunking(config)
    return adapter.write(
        options | (adapter.speculation(export, {}) if config.max_k else {}), comment
    )


def put(adapter: Launchable, options: Options, changes: Options) -> None:
    """Apply `changes`, where None removes a key. Each key keeps its place and its spelling."""
    spelt = {adapter.key(name): name for name in options}
    for name, value in changes.items():
        key = spelt.get(adapter.key(name), adapter.key(name))
        if value is None:
            options.pop(key, None)
        elif key not in options or str(options[key]) != str(value):
            options[key] = value


@dataclass
class BaseFile:
    """Every launch of a study inherits this file. It may hold secrets, so it is in no result."""

    engine: str
    text: str
    revisions: dict[str, str] = field(default_factory=dict)
    other_vocabularies: list[str] = field(default_factory=list)  # drafts padded unlike the target
    chunk: int | None = None  # that the engine runs it with, once that is known

    @property
    def adapter(self) -> Launchable:
        return LAUNCHABLE[self.engine]

    def options(self, text: str | None = None) -> Options:
        parsed = self.adapter.parse(text or self.text)
        return {self.adapter.key(name): value for name, value in parsed.items()}

    @property
    def drafting(self) -> tuple[str, Any]:
        """These are the draft and the k that the file has of its own."""
        draft, k = self.adapter.drafting(self.options())
        config = EngineConfig.parse({"target": "-", "draft": draft, "k": k}, "Its speculation")
        return config.draft, config.k

    def export(self, config: EngineConfig) -> Export:
        return Export(config, self.revisions, config.draft not in self.other_vocabularies)

    def tuned(self, config: EngineConfig, flags: Options, comment: str = "") -> str:
        adapter, before = self.adapter, self.options()
        draft, k = self.drafting
        changes: Options = {}
        if config.schedule != config.replace(draft=draft, k=k).schedule or config.draft != draft:
            changes = dict.fromkeys(adapter.speculation_keys)
            if config.max_k:
                kept = before if config.draft == draft else {}
                changes |= adapter.speculation(self.export(config), kept)
        if self.chunk not in (None, config.prefill_chunk):
            changes |= adapter.chunking(config)
        options = adapter.parse(self.text)
        put(adapter, options, changes | flags)
        return adapter.write(options, comment)

    def changes(self, config: EngineConfig, flags: Options) -> list[str]:
        """Return what `tuned` changes, as the lines of a diff."""
        before, after = self.options(), self.options(self.tuned(config, flags))
        return [
            self.hide(f"{sign} {key}: {json.dumps(side[key], default=str)}")
            for key in before | after
            for sign, side in (("-", before), ("+", after))
            if key in side and before.get(key) != after.get(key)
        ]

    @property
    def secrets(self) -> list[str]:
        found = (value for key, value in self.options().items() if _SECRET.search(key))
        listed = (value if isinstance(value, list | tuple) else [value] for value in found)
        return [str(each) for values in listed for each in values if not isinstance(each, bool)]

    def hide(self, text: str) -> str:
        for secret in filter(None, self.secrets):
            text = text.replace(secret, _HIDDEN)
        return text


def read_base_file(snapshot: Snapshot) -> BaseFile:
    """Return the file that a study on an external engine started from."""
    if found := snapshot.folder.read(study_file(snapshot.name, BASE_FILE), BaseFile):
        return found
    raise UserError(f"{snapshot.folder.path} has lost its {BASE_FILE}; run the study again.")
