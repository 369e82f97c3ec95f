"""Writes a run's result into the study folder, unless that would lose a better one."""

from runtime.config import EngineConfig
from tuner.report.summary import header
from tuner.result import Result
from tuner.store import StudyFolder, replace_file

_PREVIOUS = "previous"


def publish(folder: StudyFolder, result: Result, failed: bool) -> bool:
    """Return False if the folder's earlier result stays. `failed` says that the engine could not
    run a draft or a finalist."""
    earlier = folder.result()
    if earlier and _says_less(result, earlier, failed):
        return False
    if earlier and earlier.verdict != "unconfirmed" and result.verdict == "unconfirmed":
        for path in filter(
            lambda each: each.is_file(), (folder.path / "result.json", folder.tuned)
        ):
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
