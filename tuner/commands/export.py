"""`tuner export` writes a study's winner as another engine takes it."""

from pathlib import Path

from runtime.errors import UserError
from tuner.engines.export import adapter_for, how_to_confirm, why_unverified
from tuner.engines.files import read_base_file
from tuner.report.exports import export_file
from tuner.report.view import StudyView
from tuner.storage.files import replace_file


def export_study(folder: Path, engine: str, output: Path | None, unverified: bool) -> None:
    adapter, view = adapter_for(engine), StudyView.last_finished(folder)
    result = view.finished
    if not unverified and (reason := why_unverified(result, adapter)):
        raise UserError(
            f"This config is unverified on {adapter.name}: {reason}. Add --unverified to export it "
            f"as it is. {how_to_confirm(view, adapter)}"
        )
    _, text = export_file(view, adapter.name)
    if output:
        private = result.engine == adapter.name and bool(read_base_file(view).secrets)
        replace_file(output, text.encode(), private)
    else:
        print(text, end="")
