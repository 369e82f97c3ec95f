"""An exported file opens with a comment that says what the study found, and how."""

from datetime import date

from runtime.config import EngineConfig
from tuner.config.engine import traits_of
from tuner.engines.adapter import Options
from tuner.engines.export import Exporter
from tuner.engines.files import read_base_file
from tuner.report.summary import headline, load_lines
from tuner.report.view import StudyView
from tuner.report.words import speedup_text
from tuner.storage.result import Result


def header(result: Result, config: EngineConfig, speedups: dict[int, float]) -> str:
    """Return the comment for an exported `config`, whose predicted `speedups` are by batch size."""
    engine = f"the {result.engine} engine"
    if result.engine in result.versions:
        engine += f", version {result.versions[result.engine]}"
    lines = [f"The study's verdict: {headline(result)}"]
    if speedup_text(result.speedup) not in lines[0]:
        lines.append(f"The speedup of speculation: {speedup_text(result.speedup)}.")
    if not result.exportable:
        return "\n".join([*lines, f"Nothing was measured, on {result.hardware} with {engine}."])
    day = f" on {date.fromtimestamp(result.measured_at)}" if result.measured_at else ""
    lines.append(f"Measured on {result.hardware}, with {engine}{day}.")
    if not result.stopped_by:
        lines.append(
            "An earlier release judged this by a weaker rule; run the study again to be sure."
        )
    return "\n".join(lines + load_lines(result, config, speedups))


def export_file(
    view: StudyView, engine: str, config: EngineConfig | None = None, flags: Options | None = None
) -> tuple[str, str]:
    """Return the name and the text of the file for `config`, which defaults to the winner."""
    result = view.finished
    if config is None:
        config, flags = EngineConfig.parse(result.best), result.flags
    file = Exporter(view, view.predictor).export(engine, config, flags or {})
    comment = "\n".join([header(result, file.config, file.speedups), *file.notes])
    return file.name, file.write(comment)


def without_secrets(view: StudyView, text: str) -> str:
    """Return `text` with any keys and tokens of the study's base file hidden."""
    if traits_of(view.finished.engine).has_config_file:
        return read_base_file(view).hide(text)
    return text
