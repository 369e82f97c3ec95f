"""Optuna proposes configs, and replay scores them."""

import random
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution
from optuna.exceptions import StorageInternalError
from optuna.samplers import TPESampler
from optuna.storages import RDBStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy import URL

from runtime.config import KNOBS, LEVERS
from tuner.database import checking_contents, explaining, sqlite_url
from tuner.replay.predictor import Predictor
from tuner.space import Choices, Space
from tuner.store import StudyFolder
from tuner.trials import ATTRIBUTE, parse_trial

_LONGEST_WALK = 400
_MOST_SHOWN, _LEADERS, _SAMPLED = 640, 32, 160  # trials that the sampler learns from


class Search:
    """The sampler works on a study in memory, and each finished trial is stored in one
    transaction. So a crash leaves no trial half done, and the disk is touched once a trial."""

    def __init__(
        self,
        folder: StudyFolder,
        name: str,
        space: Space,
        predictor: Predictor,
        server: URL | None = None,
    ) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.space, self.predictor = space, predictor
        self._url = server or sqlite_url(folder.database)
        study = predictor.study
        directions: Any = [
            "minimize" if goal == "latency" else "maximize" for goal in study.objectives
        ]
        with checking_contents(self._url), self._storing():
            if not server and not folder.database.exists():
                _create_database(folder.database)
            self._stored = optuna.create_study(
                storage=_storage(self._url),
                study_name=name,
                directions=directions,
                load_if_exists=True,
            )
            earlier = self._stored.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        seed = (study.seed + len(earlier)) % 2**32
        self._sampler = TPESampler(seed=seed, multivariate=False, constant_liar=False)
        self._rng = random.Random(seed)
        with checking_contents(self._url):
            self._show_sampler(earlier)
            self.tried = dict(map(self._checked, earlier))

    def run(self, trials: int, go_on: Callable[[], bool]) -> None:
        """Until `trials` distinct configs are scored, or none is left, or `go_on` says no. It is
        asked after each trial."""
        openings = [choices for choices in self._openings() if self._key(choices) not in self.tried]
        while len(self.tried) < trials:
            if self._shown > _MOST_SHOWN:
                self._thin()
            if openings:
                self._live.enqueue_trial(openings.pop(0))
            trial, choices = self._ask()
            if self._key(choices) in self.tried:
                self._live.tell(trial, state=TrialState.FAIL)  # the sampler ignores these
                if not (near := self._untried_near(choices)):
                    return
                self._live.enqueue_trial(near)
                trial, choices = self._ask()
            self._score(trial, choices)
            if not go_on():
                return

    def add(self, choices: Choices) -> None:
        if self._key(choices) not in self.tried:
            self._live.enqueue_trial(choices)
            self._score(*self._ask())

    def front(self) -> list[Choices]:
        """The feasible trials that no other beats on every objective."""
        return [trial.params for trial in self._live.best_trials]

    def _checked(self, trial: FrozenTrial) -> tuple[str, Choices]:
        """Return a stored trial's key and choices, or raise if any part of it is not as stored."""
        parse_trial(trial.number, trial.user_attrs[ATTRIBUTE])
        for name, distribution in trial.distributions.items():
            if distribution != CategoricalDistribution(self.space.values[name]):
                raise ValueError(name)
        if (
            self.space.complete(trial.params) != trial.params
            or "violation" not in trial.constraints
        ):
            raise ValueError(trial.number)
        return self._key(trial.params), trial.params

    def _show_sampler(self, trials: list[FrozenTrial]) -> None:
        self._live = optuna.create_study(directions=self._stored.directions, sampler=self._sampler)
        self._live.add_trials(trials)
        self._shown = len(trials)

    def _thin(self) -> None:
        """The sampler reads all its trials for every choice, so a long search would take quadratic
        time. It keeps the front, the leaders and a sample of the rest."""
        sign = 1 if self._live.directions[0] == StudyDirection.MINIMIZE else -1
        trials = self._live.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        trials.sort(key=lambda trial: (trial.constraints["violation"], sign * trial.values[0]))
        front = {tuple(trial.values): trial for trial in self._live.best_trials}
        rest = self._rng.sample(trials, min(_SAMPLED, len(trials)))
        kept = {trial.number: trial for trial in (*front.values(), *trials[:_LEADERS], *rest)}
        self._show_sampler([kept[number] for number in sorted(kept)])

    def _openings(self) -> list[Choices]:
        """No speculation, then each draft at each k, with the other knobs at their defaults."""
        values = self.space.values
        partial = [{"draft": draft, "k": k} for k, draft in product(values["k"], values["draft"])]
        choices = [self.space.complete(each) for each in partial]
        return list({self._key(each): each for each in choices}.values())

    def _ask(self) -> tuple[optuna.Trial, Choices]:
        trial, self._shown = self._live.ask(), self._shown + 1
        values = self.space.values
        return trial, self.space.choose(lambda name: trial.suggest_categorical(name, values[name]))

    def _untried_near(self, choices: Choices) -> Choices | None:
        for _ in range(_LONGEST_WALK):
            name = self._rng.choice(list(choices))
            choices = self.space.complete(
                choices | {name: self._rng.choice(self.space.values[name])}
            )
            if self._key(choices) not in self.tried:
                return choices
        return None

    def _score(self, trial: optuna.Trial, choices: Choices) -> None:
        config = self.space.config(choices)
        predicted = self.predictor.predict(config)
        trial.set_constraint("violation", predicted.violation)
        knobs = config.model_dump(mode="json", include={*KNOBS, *LEVERS, "tensor_parallel"})
        trial.set_user_attr(ATTRIBUTE, {"knobs": knobs, "score": asdict(predicted)})
        finished = self._live.tell(trial, list(predicted.values.values()))
        with self._storing():
            self._stored.add_trial(finished)
        self.tried[self._key(choices)] = choices

    def _key(self, choices: Choices) -> str:
        return self.space.config(choices).model_dump_json()

    def _storing(self) -> AbstractContextManager[None]:
        advice = " Finished trials are kept; fix that and run the same command."
        return explaining(self._url, "write", advice, StorageInternalError)


def _storage(url: URL) -> RDBStorage:
    return RDBStorage(url.render_as_string(hide_password=False))


def _create_database(path: Path) -> None:
    """Optuna makes its tables in several steps, so they are made aside and moved in."""
    aside = path.with_name(f".{path.name}.partial")
    for leftover in path.parent.glob(f"{aside.name}*"):
        leftover.unlink()
    _storage(sqlite_url(aside)).engine.dispose()
    aside.replace(path)
