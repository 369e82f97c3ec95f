"""The export phase writes a run's result, unless that would replace a better one."""

from importlib.metadata import version
from typing import NamedTuple

from runtime.config import EngineConfig
from tuner import __version__
from tuner.measure.results import judged_finalists
from tuner.measure.rounds import Measurements, read_measurements, rounds_of, write_measurements
from tuner.measure.scoring import most_in_flight
from tuner.report.exports import header
from tuner.search.k_schedule import speedups_by_batch, with_safe_schedule
from tuner.search.optimizer import Search
from tuner.search.trials import read_trials
from tuner.storage.files import replace_file
from tuner.storage.folder import StudyFolder
from tuner.storage.result import Interval, Result, Stop
from tuner.study.confirm import Confirmation
from tuner.study.explain import explain
from tuner.study.notes import prediction_notes, steadiness_notes, waiting_notes
from tuner.study.setup import Setup

_PREVIOUS = "previous"


class Conclusion(NamedTuple):
    result: Result
    published: bool  # If not, the folder's earlier result says more, and stays.


def export_winner(setup: Setup, search: Search, confirmation: Confirmation) -> Conclusion:
    traffic, analysis, seconds = (
        confirmation.traffic,
        confirmation.analysis,
        setup.budget.sweep_seconds,
    )
    measurements, best = traffic.measurements, analysis.finalists[analysis.best]
    # Its k schedule is older than the corrected costs, and may change where it was never in use.
    rounds = rounds_of(analysis.rounds, analysis.best)
    in_flight = (most_in_flight(run) for each in rounds for run in each.runs[analysis.best])
    best.config = with_safe_schedule(
        search.predictor, best.config, seconds, max(in_flight, default=0)
    )

    result = _unconfirmed(setup, confirmation.stop, len(search.tried))
    result.verdict, result.best, result.flags = analysis.verdict, best.config.as_dict(), best.flags
    result.speedup = analysis.interval(analysis.best_speculative, analysis.baseline)
    if analysis.speedup and analysis.speedup.replayed:
        result.replayed_prompts = analysis.speedup.seen
    for index in measurements.eligible:
        if analysis.finalists[index].current and analysis.leaders:
            result.speedup_over_current = analysis.interval(analysis.best, index)
    result.finalists = judged_finalists(traffic, analysis)
    result.measured_at = measurements.measured_at or None
    if confirmation.to_settle:
        result.rounds_to_settle, result.seconds_to_settle = confirmation.to_settle
    result.notes += steadiness_notes(measurements, analysis)
    result.notes += prediction_notes(result.finalists, result.objective)
    result.notes += waiting_notes(len(measurements.waiting), confirmation.out_of_launches)
    result.predicted_speedup_by_batch = speedups_by_batch(search.predictor, best.config)
    explain(result, analysis, search, seconds)
    return _finish(setup, result, measurements, confirmation.draft_failed)


def export_unmeasured(setup: Setup, stop: Stop) -> Conclusion:
    """Conclude a run that stopped before it had any finalist."""
    result = _unconfirmed(setup, stop, len(read_trials(setup.folder, setup.name)))
    return _finish(setup, result, read_measurements(setup.folder, setup.name), False)


def _unconfirmed(setup: Setup, stop: Stop, trials: int) -> Result:
    """Return the result of a study that has measured nothing."""
    study, info = setup.study, setup.backend.info
    return Result(
        study=setup.name,
        verdict="unconfirmed",
        stopped_by=stop,
        best=info.base.replace(verify_chunk=min(study.search.verify_chunk)).as_dict(),
        speedup=Interval(),
        objective=study.objectives[0],
        trials=trials,
        seconds=0,
        slo=study.slo,
        notes=setup.progress.notes + setup.workers.notes,
        engine=study.engine.name,
        hardware=info.hardware,
        versions={"specdec-tuner": __version__, **info.versions, "optuna": version("optuna")},
        revisions=info.revisions,
        seeds={"study": study.seed},
    )


def _finish(
    setup: Setup, result: Result, measurements: Measurements, draft_failed: bool
) -> Conclusion:
    """Add this run's time and launches to the study's totals, and store everything."""
    result.changes = setup.backend.changes(EngineConfig.parse(result.best), result.flags)
    result.launches = measurements.launches = measurements.launches + setup.backend.launches
    result.seconds = measurements.seconds = measurements.seconds + setup.budget.spent()
    write_measurements(setup.folder, setup.name, measurements)
    failed = draft_failed or any(each.failure for each in measurements.finalists)
    published = _publish(setup.folder, result, failed)
    setup.progress.start("done", "Done", 1)
    return Conclusion(result, published)


def _publish(folder: StudyFolder, result: Result, failed: bool) -> bool:
    """Write the result, or return False if the folder's earlier one stays.

    `failed` says that the engine could not run a draft or a finalist.
    """
    earlier = folder.result()
    if earlier and _says_less(result, earlier, failed):
        return False
    if earlier and earlier.verdict != "unconfirmed" and result.verdict == "unconfirmed":
        for path in (folder.path / "result.json", folder.tuned):
            if path.is_file():
                replace_file(folder.path / _PREVIOUS / path.name, path.read_bytes())
        result.notes.append(f"The earlier result and its tuned.yaml are kept in {_PREVIOUS}/.")
    config = EngineConfig.parse(result.best)
    folder.publish(result, header(result, config, result.predicted_speedup_by_batch))
    return True


def _says_less(result: Result, earlier: Result, failed: bool) -> bool:
    if not result.exportable:
        return bool(earlier.exportable)
    if earlier.verdict == "unconfirmed":
        return False
    no_interval = result.speedup.low is None
    if result.verdict == "unconfirmed":
        return no_interval or result.stopped_by == "interrupt"
    return failed and no_interval and earlier.speedup.low is not None
