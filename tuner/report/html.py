"""The HTML report is one file that opens with no network."""

from html import escape
from pathlib import Path

from plotly.offline import get_plotlyjs

from runtime.errors import UserError
from tuner.report import sections
from tuner.report.answers import coloured_answer
from tuner.report.summary import change_lines, finalist_line, knob_lines, reasons
from tuner.report.view import StudyView
from tuner.storage.files import replace_file

_STYLE = """
body {font: 15px/1.5 system-ui, sans-serif; max-width: 1250px; margin: 2em auto; padding: 0 1em}
.conclusion {font-size: 1.2em; font-weight: 600}
.charts {display: grid; grid-template-columns: repeat(auto-fill, minmax(480px, 1fr)); gap: 1em}
"""


def bullets(items: list[str]) -> str:
    return f"<ul>{''.join(f'<li>{escape(item)}</li>' for item in items)}</ul>"


def _section(title: str, section: sections.Section) -> str:
    options = {"full_html": False, "include_plotlyjs": False, "config": {"displaylogo": False}}
    figures = "".join(figure.to_html(**options) for figure in section.figures.values())
    conclusion = f'<p class="conclusion">{escape(section.conclusion)}</p>'
    return f'<h2>{title}</h2>{conclusion}<div class="charts">{figures}</div>' if figures else ""


def write_report(folder: Path, output: Path, with_text: bool) -> Path:
    view = StudyView.last_finished(folder)
    result, predictor, lead = view.result, view.predictor, view.lead
    if not result or not predictor:
        raise UserError(f"{folder} has no finished study; `tuner run` makes one.")
    finalists = [finalist_line(finalist, result) for finalist in result.finalists]
    load, metric = view.loads[0], view.latency_metrics[0]
    parts = [
        f"<h1>{escape(view.title)}</h1><p>Measured on {escape(result.hardware)}.</p>",
        _section("Study", sections.overview(view)),
        *map(bullets, (knob_lines(result) + change_lines(result), finalists)),
        bullets(reasons(result) + result.notes),
        _section(
            "Trade-offs", sections.trade_offs(view, load, metric, lead.draft if lead else None)
        ),
        _section("Acceptance", sections.acceptance(view)),
        coloured_answer(predictor, lead, 0) if with_text and lead else "",
        _section("Production", sections.production(view)),
    ]
    head = f'<meta charset="utf-8"><title>{escape(view.title)}</title><style>{_STYLE}</style>'
    head += f"<script>{get_plotlyjs()}</script>"
    page = f'<!doctype html><html lang="en">{head}{"".join(parts)}</html>'
    replace_file(output, page.encode())
    return output
