"""These helpers grow a study folder to a size that is worth timing."""

import sqlite3
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

from tuner.report.view import StudyView
from tuner.search.trials import ATTRIBUTE
from tuner.watch import history
from tuner.watch.signals import Signals


def seconds_of(scheduled: Callable[[], Any]) -> float:
    start = time.perf_counter()
    scheduled()
    return round(time.perf_counter() - start, 2)


def add_trials(view: StudyView, total: int) -> None:
    """Repeat its first trials until it has `total`."""
    with closing(sqlite3.connect(view.folder.database)) as database, database:
        query = "SELECT value_json FROM trial_user_attributes ORDER BY trial_id LIMIT 300"
        stored = [value for (value,) in database.execute(query)]
        count, study = database.execute("SELECT count(*), max(study_id) FROM trials").fetchone()
        for number in range(count, total):
            insert = "INSERT INTO trials (number, study_id, state) VALUES (?, ?, 'COMPLETE')"
            row = database.execute(insert, (number, study)).lastrowid
            insert = (
                "INSERT INTO trial_user_attributes (trial_id, key, value_json) VALUES (?, ?, ?)"
            )
            database.execute(insert, (row, ATTRIBUTE, stored[number % len(stored)]))


def add_scrapes(view: StudyView, scrapes: int) -> None:
    """Add made-up scrapes, ten seconds apart, which drift near the end."""
    for index in range(scrapes):
        length = 3.4 - (index > 0.8 * scrapes) + index % 50 / 200
        scrape = Signals(time=time.time() + 10 * (index - scrapes), engines=[], speculating=True)
        scrape.acceptance_length, scrape.expected_acceptance_length, scrape.batch = length, 3.5, 1
        scrape.tokens_per_second, scrape.mean_seconds = 5 * length, {"tpot": 0.16 / length}
        scrape.alerts = {"drift": "Acceptance has drifted; tune again."} if length < 3 else {}
        history.append(view.folder.path / history.FILE, scrape)
