"""This module reads a study's trials straight from Optuna's tables.

That is many times quicker than Optuna's own API, and the dashboard can ask for only the new trials.
The tables are not public, so `pyproject.toml` caps Optuna's version and a test compares the two
ways.
"""

import json
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter
from sqlalchemy import NullPool, create_engine, text

from tuner.measure.scoring import Score
from tuner.storage.database import checking_contents, explaining, stored_url
from tuner.storage.folder import StudyFolder

ATTRIBUTE = "replay"

_QUERY = text(
    """
    SELECT trials.number, attributes.value_json
    FROM trials
    JOIN studies ON studies.study_id = trials.study_id
    JOIN trial_user_attributes AS attributes ON attributes.trial_id = trials.trial_id
    WHERE studies.study_name = :study AND attributes.key = :key AND trials.number > :after
    ORDER BY trials.number
    """
)


@dataclass(frozen=True)
class Trial:
    number: int
    knobs: dict[str, Any]
    predicted: Score


_TRIAL = TypeAdapter(Trial)


def read_trials(folder: StudyFolder, study: str, after: int = -1) -> list[Trial]:
    if not (url := stored_url(folder, study)):
        return []
    asked = {"study": study, "key": ATTRIBUTE, "after": after}
    with checking_contents(url), explaining(url, "read"):
        with create_engine(url, poolclass=NullPool).connect() as connection:
            rows = connection.execute(_QUERY, asked).all()
        return [parse_trial(number, json.loads(value)) for number, value in rows]


def parse_trial(number: int, attribute: Any) -> Trial:
    return _TRIAL.validate_python(
        {"number": number, "knobs": attribute["knobs"], "predicted": attribute["score"]}
    )
