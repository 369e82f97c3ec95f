"""`tuner export`."""

from pathlib import Path

from runtime.errors import UserError
from tuner.export import adapter_for, doubt, export_text, how_to_confirm
from tuner.report.findings import Findings
from tuner.store import replace_file


def export_study(folder: Path, engine: str, output: Path | None, unverified: bool) -> None:
    adapter, findings = adapter_for(engine), Findings.last_finished(folder)
    result = findings.finished
    if not unverified and (reason := doubt(result, adapter)):
        raise UserError(
            f"This config is unverified on {adapter.name}: {reason}. Add --unverified to export it "
            f"as it is. {how_to_confirm(findings, result, adapter)}"
        )
    text = export_text(findings, adapter)
    if output:
        private = result.engine == adapter.name and bool(findings.base_file.secrets)
        replace_file(output, text.encode(), private)
    else:
        print(text, end="")
