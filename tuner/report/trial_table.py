"""This module gives a study's trials as a table."""

import pandas as pd

from tuner.search.trials import read_trials
from tuner.storage.folder import StudyFolder


def trial_table(folder: StudyFolder, study: str, after: int = -1) -> pd.DataFrame:
    """Return a row for each trial. Each load's predicted figures are under `figure @ load`."""
    return pd.DataFrame(
        {
            "trial": trial.number,
            **{knob: str(value).replace("'", "") for knob, value in trial.knobs.items()},
            "feasible": not trial.predicted.violation,
            "fits": bool(trial.predicted.loads),
            **trial.predicted.values,
            **{
                f"{name} @ {load}": value
                for load, figures in trial.predicted.loads.items()
                for name, value in figures.items()
            },
        }
        for trial in read_trials(folder, study, after)
    )


def trials_csv(trials: pd.DataFrame) -> str:
    """Return the table as CSV.

    Text that a spreadsheet would run as a formula gets an apostrophe.
    """
    safe = trials.replace(r"^(?=\s*[=+\-@])", "'", regex=True)
    return safe.assign(kind="predicted").to_csv(index=False)
