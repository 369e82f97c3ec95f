"""A study's answer in another engine's form."""

import shlex

from runtime.config import EngineConfig, is_model
from runtime.errors import UserError
from tuner.engines import ENGINES, LAUNCHABLE
from tuner.engines.adapter import Adapter, Export, Options
from tuner.engines.files import fresh_file
from tuner.k_schedule import speedups_by_batch, with_safe_schedule
from tuner.report.findings import Findings
from tuner.report.summary import header
from tuner.result import Result
from tuner.space import label
from tuner.store import yaml_text
from tuner.trials import read_trials

_OURS_ALONE = ("memory", "verify_chunk", "draft_kv_share", "verification", "draft_quantization")


def adapter_for(engine: str) -> Adapter:
    name = engine.strip().lower()
    if name not in ENGINES:
        raise UserError(f"There is no export to `{engine}`; use one of {', '.join(ENGINES)}.")
    return ENGINES[name]


def doubt(result: Result, adapter: Adapter) -> str | None:
    """Why the study does not vouch for its winner on this engine, if it does not."""
    if result.engine != adapter.name:
        return f"it was measured on the {result.engine} engine, and timings will differ"
    if result.verdict in ("infeasible", "unconfirmed"):
        return f"its verdict is {result.verdict}"
    return None


def how_to_confirm(findings: Findings, result: Result, adapter: Adapter) -> str:
    if adapter.name not in LAUNCHABLE:
        return f"A study cannot run on {adapter.name}, so benchmark it there yourself."
    source = findings.status.source if findings.status else None
    command = ["tuner", "run", *filter(None, [source])]
    if result.engine != adapter.name:
        out = f"{findings.folder.path.resolve()}-{adapter.name}"
        gguf = "With its models named as GGUF files, this" * (adapter.name == "llama.cpp")
        command += ["--engine", adapter.name, "--out", out]
        return f"{gguf or 'This'} confirms it: {shlex.join(command)}"
    command += ["--out", str(findings.folder.path)]
    first = "Ease the SLO or the load, then" if result.verdict == "infeasible" else "To go on,"
    return f"{first} run: {shlex.join(command)}"


def export_text(
    findings: Findings,
    adapter: Adapter,
    config: EngineConfig | None = None,
    flags: Options | None = None,
) -> str:
    """Of `config` or the study's winner; if the engine cannot run that, of the nearest it can."""
    result = findings.finished
    if config is None:
        config, flags = EngineConfig.parse(result.best), result.flags
    notes = []
    if reason := doubt(result, adapter):
        notes.append(f"UNVERIFIED on {adapter.name}: {reason}.")
    if result.engine != adapter.name:
        if lacking := adapter.lacks(config, _same_vocabulary(findings, config)):
            config = _best_runnable(findings, adapter, config)
            notes.append(f"Left out, as {adapter.name} lacks them: {', '.join(lacking)}.")
            notes.append(f"This is the best config that it can run, as predicted: {label(config)}.")
        if result.engine == "builtin":
            notes.append(f"It has no setting like these of ours: {', '.join(_OURS_ALONE)}.")
        else:
            notes.append(f"Left out: the base file and flags that {result.engine} ran with.")
    config, heading = _safe_at_any_load(findings, config, adapter)
    start = f"Start it with: {adapter.start.replace('TARGET', shlex.quote(config.target))}"
    comment = "\n".join([heading, *notes, start])
    if result.engine == adapter.name:
        return findings.base_file.tuned(config, flags or {}, comment)
    export = Export(config, result.revisions, _same_vocabulary(findings, config))
    return fresh_file(adapter, export, comment)


def builtin_text(findings: Findings, config: EngineConfig) -> str:
    """Return `config` as a file for `tuner serve`."""
    config, heading = _safe_at_any_load(findings, config, None)
    return yaml_text(config.as_dict(), heading)


def _safe_at_any_load(
    findings: Findings, config: EngineConfig, adapter: Adapter | None
) -> tuple[EngineConfig, str]:
    """Return `config` and its header. If its study did not give it a k schedule that ends at 0
    and the engine takes one, it gets one here."""
    result, predictor = findings.finished, findings.predictor
    speedups = result.predicted_speedup_by_batch
    stored = speedups and config == EngineConfig.parse(result.best)
    same_engine = result.engine == (adapter.name if adapter else "builtin")
    endless = config.k_at(config.max_batch) > 0
    if predictor and endless and not (result.stopped_by and same_engine):
        safe = with_safe_schedule(predictor, config)
        if safe != config and not (
            adapter and adapter.lacks(safe, _same_vocabulary(findings, safe))
        ):
            config, stored = safe, False
    if not stored:
        speedups = speedups_by_batch(predictor, config) if predictor else {}
    return config, header(result, config, speedups)


def _same_vocabulary(findings: Findings, config: EngineConfig) -> bool:
    predictor = findings.predictor
    if not predictor or not is_model(config.draft):
        return True
    if predictor.simulator.policy:
        return findings.base_file.export(config).same_vocabulary
    target, draft = (predictor.simulator.footprints[name] for name in (config.target, config.draft))
    return target.vocabulary == draft.vocabulary


def _best_runnable(findings: Findings, adapter: Adapter, wanted: EngineConfig) -> EngineConfig:
    """Among the searched configs, and the wanted one as a plain chain at each k."""
    predictor = findings.predictor
    if predictor is None:
        raise UserError(f"{findings.folder.path} has lost its replay data; run the study again.")
    objective = findings.objective
    trials = read_trials(findings.folder, findings.name)
    trials.sort(key=lambda trial: (trial.predicted.violation, -trial.predicted.merit(objective)))

    def runnable(config: EngineConfig) -> bool:
        return not adapter.lacks(config, _same_vocabulary(findings, config))

    searched = next(
        filter(runnable, (predictor.base.replace(**trial.knobs) for trial in trials)), None
    )
    chains = (wanted.replace(k=k, tree_depth=0, copy_from=0) for k in range(1, 9))
    candidates = [*filter(runnable, chains), searched or wanted.replace(draft="none")]
    scores = map(predictor.predict, candidates)
    ranks = [(-score.violation, score.merit(objective)) for score in scores]
    return candidates[ranks.index(max(ranks))]
