"""Reads a study's trials straight from Optuna's tables: many times quicker than through Optuna,
and it can ask for only those that are new."""

import json
from dataclasses import dataclass
from typing import Any

from sqlalchemy import URL, NullPool, create_engine, text
from sqlalchemy.exc import DBAPIError

from runtime.errors import UserError
from tuner.scoring import Score
from tuner.store import StudyFolder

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


def storage_url(folder: StudyFolder) -> str:
    return URL.create("sqlite", database=str(folder.database.resolve())).render_as_string()


def read_trials(folder: StudyFolder, study: str, after: int = -1) -> list[Trial]:
    if not folder.database.is_file():
        return []
    try:
        with create_engine(storage_url(folder), poolclass=NullPool).connect() as connection:
            rows = connection.execute(
                _QUERY, {"study": study, "key": ATTRIBUTE, "after": after}
            ).all()
    except DBAPIError as error:
        raise UserError(f"Cannot read {folder.database}: {error.orig}.") from error
    stored = ((number, json.loads(value)) for number, value in rows)
    return [Trial(number, data["knobs"], Score(**data["score"])) for number, data in stored]
