"""This module puts a study's answer into the form that an engine takes."""

import shlex
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from runtime.config import EngineConfig
from runtime.errors import UserError
from tuner.config.engine import traits_of
from tuner.config.labels import label
from tuner.engines import ENGINES, LAUNCHABLE
from tuner.engines.adapter import Adapter, Export, Options
from tuner.engines.files import fresh_file, read_base_file
from tuner.search.k_schedule import speedups_by_batch, with_safe_schedule
from tuner.search.predictor import Predictor
from tuner.search.trials import read_trials
from tuner.storage.files import yaml_text
from tuner.storage.folder import TUNED
from tuner.storage.result import Result
from tuner.storage.snapshot import Snapshot

_OURS_ALONE = ("memory", "verify_chunk", "draft_kv_share", "verification", "draft_quantization")


def adapter_for(engine: str) -> Adapter:
    name = engine.strip().lower()
    if name not in ENGINES:
        raise UserError(f"There is no export to `{engine}`; use one of {', '.join(ENGINES)}.")
    return ENGINES[name]


def why_unverified(result: Result, adapter: Adapter) -> str | None:
    """Return why the study does not vouch for its winner on this engine, or None if it does."""
    if result.engine != adapter.name:
        return f"it was measured on the {result.engine} engine, and timings will differ"
    if result.verdict in ("infeasible", "unconfirmed"):
        return f"its verdict is {result.verdict}"
    return None


def how_to_confirm(snapshot: Snapshot, adapter: Adapter) -> str:
    if adapter.name not in LAUNCHABLE:
        return f"A study cannot run on {adapter.name}, so benchmark it there yourself."
    result, command = snapshot.finished, ["tuner", "run"]
    if snapshot.status and snapshot.status.source:
        command.append(snapshot.status.source)
    if result.engine != adapter.name:
        out = f"{snapshot.folder.path.resolve()}-{adapter.name}"
        command += ["--engine", adapter.name, "--out", out]
        this = "With its models named as GGUF files, this" if adapter.needs_gguf else "This"
        return f"{this} confirms it: {shlex.join(command)}"
    command += ["--out", str(snapshot.folder.path)]
    first = "Ease the SLO or the load, then" if result.verdict == "infeasible" else "To go on,"
    return f"{first} run: {shlex.join(command)}"


class ExportFile(NamedTuple):
    """This is all of an exported file but its opening comment, which the caller words."""

    name: str
    config: EngineConfig
    speedups: dict[int, float]  # Replay predicts these for `config`, by batch size.
    notes: list[str]
    write: Callable[[str], str]  # It takes the comment, and returns the file's text.


class Exporter:
    def __init__(self, snapshot: Snapshot, predictor: Predictor | None) -> None:
        self._snapshot, self._result, self._predictor = snapshot, snapshot.finished, predictor

    def export(self, engine: str, config: EngineConfig, flags: Options) -> ExportFile:
        """Return `config` for `engine`, or the nearest config that the engine can run."""
        result, adapter = self._result, ENGINES.get(engine)
        if adapter is None:  # `tuner serve` takes a config as it is.
            config, speedups = self._safe_at_any_load(engine, config)
            return ExportFile(TUNED, config, speedups, [], partial(yaml_text, config.as_dict()))
        notes = []
        if reason := why_unverified(result, adapter):
            notes.append(f"UNVERIFIED on {engine}: {reason}.")
        if result.engine != engine:
            if lacking := self._lacks(adapter, config):
                config = self._best_runnable(adapter, config)
                notes.append(f"Left out, as {engine} lacks them: {', '.join(lacking)}.")
                notes.append(
                    f"This is the best config that it can run, as predicted: {label(config)}."
                )
            if traits_of(result.engine).has_config_file:
                notes.append(f"Left out: the base file and flags that {result.engine} ran with.")
            else:
                notes.append(f"It has no setting like these of ours: {', '.join(_OURS_ALONE)}.")
        config, speedups = self._safe_at_any_load(engine, config)
        start = adapter.start.replace("TARGET", shlex.quote(config.target))
        notes.append(f"Start it with: {start}")
        if result.engine == engine:
            write = partial(read_base_file(self._snapshot).tuned, config, flags)
        else:
            export = Export(config, result.revisions, self._same_vocabulary(config))
            write = partial(fresh_file, adapter, export)
        return ExportFile(adapter.file_name, config, speedups, notes, write)

    def _safe_at_any_load(
        self, engine: str, config: EngineConfig
    ) -> tuple[EngineConfig, dict[int, float]]:
        """Return `config` and its predicted speedups by batch size.

        If its study did not give it a k schedule that ends at 0, and the engine takes one, it gets
        one here.
        """
        result, predictor, adapter = self._result, self._predictor, ENGINES.get(engine)
        always_drafts = config.k_at(config.max_batch) > 0
        if predictor and always_drafts and not (result.stopped_by and result.engine == engine):
            safe = with_safe_schedule(predictor, config)
            if safe != config and not (adapter and self._lacks(adapter, safe)):
                return safe, speedups_by_batch(predictor, safe)
        if result.predicted_speedup_by_batch and config == EngineConfig.parse(result.best):
            return config, result.predicted_speedup_by_batch
        return config, speedups_by_batch(predictor, config) if predictor else {}

    def _lacks(self, adapter: Adapter, config: EngineConfig) -> list[str]:
        return adapter.lacks(config, self._same_vocabulary(config))

    def _same_vocabulary(self, config: EngineConfig) -> bool:
        if not self._predictor or not config.proposer.needs_kv:
            return True
        if traits_of(self._result.engine).has_config_file:
            return read_base_file(self._snapshot).export(config).same_vocabulary
        footprints = self._predictor.simulator.footprints
        return footprints[config.target].vocabulary == footprints[config.draft].vocabulary

    def _best_runnable(self, adapter: Adapter, wanted: EngineConfig) -> EngineConfig:
        """Return the best of the searched configs and of `wanted` as a plain chain at each k."""
        predictor, folder, objective = (
            self._predictor,
            self._snapshot.folder,
            self._result.objective,
        )
        if predictor is None:
            raise UserError(f"{folder.path} has lost its replay data; run the study again.")

        def runnable(config: EngineConfig) -> bool:
            return not self._lacks(adapter, config)

        trials = read_trials(folder, self._result.study)
        trials.sort(key=lambda trial: trial.predicted.rank(objective), reverse=True)
        searched = filter(runnable, (predictor.base.replace(**trial.knobs) for trial in trials))
        chains = (wanted.replace(k=k, tree_depth=0, copy_from=0) for k in range(1, 9))
        configs = [*filter(runnable, chains), next(searched, wanted.without_draft())]
        return max(configs, key=lambda config: predictor.predict(config).rank(objective))
