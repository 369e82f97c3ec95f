"""`tuner export`."""

from pathlib import Path

from runtime.errors import UserError
from tuner.export import adapter_for, export_text
from tuner.report.findings import Findings
from tuner.store import replace_file


def export_study(folder: Path, engine: str, output: Path | None, unverified: bool) -> None:
    adapter = adapter_for(engine)
    text = export_text(Findings.of(folder), adapter)
    if not unverified:
        raise UserError(
            f"This study measured the built-in runtime, and its timings may not hold on "
            f"{adapter.name}. Add --unverified to export it, and benchmark it there."
        )
    if output:
        replace_file(output, text.encode())
    else:
        print(text, end="")
