"""This shows one recorded answer, with each token coloured by how speculation would produce it."""

from html import escape

from runtime.config import EngineConfig
from tuner.replay.acceptance import replay_answer
from tuner.search.predictor import Predictor

# Underlines tell the kinds apart without their colours.
_STYLES = {
    "accepted": "background:#009E7340",
    "corrected": "background:#D55E0050;text-decoration:underline wavy",
    "bonus": "background:#1F87D150;text-decoration:underline",
    "undrafted": "background:#8A8F9830",
}


def token_kinds(steps: list[tuple[int, int]]) -> list[str]:
    kinds = ["undrafted"]  # the prefill's
    for drafted, accepted in steps:
        kinds += ["accepted"] * accepted
        if not drafted:
            kinds.append("undrafted")
        else:
            kinds.append("bonus" if accepted == drafted else "corrected")
    return kinds


def coloured_answer(predictor: Predictor, config: EngineConfig, index: int) -> str:
    def span(kind: str, text: str) -> str:
        return (
            f'<span class="{kind}" style="{_STYLES[kind]};border-radius:3px">{escape(text)}</span>'
        )

    pieces = predictor.simulator.record.answers[index].pieces
    if not predictor.simulator.knows_each_token(config):
        tokens = escape("".join(pieces))
        key = (
            "This engine counts a draft model's accepted tokens, and does not say which they were."
        )
    else:
        tokens = "".join(
            map(span, token_kinds(replay_answer(predictor.simulator, config, index)), pieces)
        )
        key = " ".join(span(kind, kind) for kind in _STYLES)
    return f'<p>{key}</p><div class="answer" style="white-space:pre-wrap">{tokens}</div>'
