"""A study's answer in another engine's form."""

from runtime.config import EngineConfig, is_model
from runtime.errors import UserError
from tuner.engines import ENGINES
from tuner.engines.adapter import Adapter, Export
from tuner.report.findings import Findings
from tuner.report.summary import provenance
from tuner.space import label
from tuner.trials import read_trials

_OURS_ALONE = ("memory", "verify_chunk", "draft_kv_share", "verification", "draft_quantization")


def adapter_for(engine: str) -> Adapter:
    name = engine.strip().lower()
    if name not in ENGINES:
        raise UserError(f"There is no export to `{engine}`; use one of {', '.join(ENGINES)}.")
    return ENGINES[name]


def export_text(findings: Findings, adapter: Adapter, config: EngineConfig | None = None) -> str:
    """Of `config` or the study's winner; if the engine cannot run that, of the nearest it can."""
    result = findings.result
    if result is None:
        raise UserError(f"{findings.folder.path} has no finished study.")
    config = config or EngineConfig.parse(result.best)
    notes = [
        provenance(result),
        f"UNVERIFIED on {adapter.name}, where timings will differ.",
    ]
    if lacking := adapter.lacks(config, _same_vocabulary(findings, config)):
        config = _best_runnable(findings, adapter, config)
        notes.append(f"Left out, as {adapter.name} lacks them: {', '.join(lacking)}.")
        notes.append(f"This is the best config that it can run, as predicted: {label(config)}.")
    notes.append(f"It has no setting like these of ours: {', '.join(_OURS_ALONE)}.")
    export = Export(config, "\n".join(notes), result.revisions, _same_vocabulary(findings, config))
    return adapter.write(export)


def _same_vocabulary(findings: Findings, config: EngineConfig) -> bool:
    predictor = findings.predictor
    if not predictor or not is_model(config.draft):
        return True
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
