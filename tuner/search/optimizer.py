"""Optuna proposes configs, and replay scores them."""

import copy
import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution
from optuna.exceptions import StorageInternalError
from optuna.samplers import RandomSampler, TPESampler
from optuna.storages import RDBStorage
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy import URL

from runtime.config import KNOBS
from tuner.search.parameters import Parameter
from tuner.search.predictor import Predictor
from tuner.search.space import Knobs, Space
from tuner.search.trials import ATTRIBUTE, parse_trial
from tuner.storage.database import checking_contents, explaining, sqlite_url
from tuner.storage.folder import StudyFolder

_MOST_REPEATS = 200  # After so many in a row, the search space is taken to be used up.
# TPE reads all earlier trials for every choice, so a long search would take quadratic time. It has
# long since settled by this many configs, and any further ones are drawn at random.
_MOST_TPE_TRIALS = 640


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
        self._tpe = TPESampler(seed=seed, multivariate=False, constant_liar=False)
        self._random = RandomSampler(seed)
        self._live = optuna.create_study(directions=directions, sampler=self._tpe)
        # Optuna lets no study change a category's choices, so a stored study keeps its own.
        for trial in earlier:
            for knob, kind in trial.distributions.items():
                if isinstance(kind, CategoricalDistribution) and knob in space.values:
                    space.values[knob] = list(kind.choices)
        self._parameters = {name: Parameter(name, values) for name, values in space.values.items()}
        self._distributions = {
            name: distribution
            for parameter in self._parameters.values()
            for name, distribution in parameter.distributions.items()
        }
        with checking_contents(self._url):
            # Release 0.1.0 stored every knob as a category, and Optuna lets no study change that.
            self._stores_categories = any(
                isinstance(trial.distributions["prefill_chunk"], CategoricalDistribution)
                for trial in earlier[:1]
            )
            stored = [(trial, self._stored_knobs(trial)) for trial in earlier]
            self._live.add_trials([self._with_knobs(*each) for each in stored])
            self.tried = {self._key(knobs): knobs for _, knobs in stored}

    def run(
        self, trials: int, deadline: float = math.inf, on_trial: Callable[[], None] = lambda: None
    ) -> None:
        """Search until `trials` distinct configs are scored, or none is left, or the Unix time
        `deadline` has passed."""
        openings = [knobs for knobs in self._openings() if self._key(knobs) not in self.tried]
        repeats = 0
        while len(self.tried) < trials and repeats < _MOST_REPEATS:
            # TPE soon proposes only configs that it has tried, so each repeat earns a random one.
            at_random = repeats or len(self.tried) >= _MOST_TPE_TRIALS
            self._live.sampler = self._random if at_random else self._tpe
            trial, knobs = self._ask(openings.pop(0) if openings else None)
            if self._key(knobs) in self.tried:
                self._live.tell(trial, state=TrialState.FAIL)  # The sampler ignores these.
                repeats += 1
                continue
            self._score(trial, knobs)
            repeats = 0
            on_trial()
            if time.time() >= deadline:
                return

    def add(self, knobs: Knobs) -> None:
        if self._key(knobs) not in self.tried:
            self._score(*self._ask(knobs))

    def front(self) -> list[Knobs]:
        """Return the feasible trials that no other beats on every objective."""
        return [self._knobs_of(trial) for trial in self._live.best_trials]

    def _stored_knobs(self, trial: FrozenTrial) -> Knobs:
        """Return a stored trial's knobs, or raise if any part of it is damaged."""
        parse_trial(trial.number, trial.user_attrs[ATTRIBUTE])
        if "violation" not in trial.constraints:
            raise ValueError(trial.number)
        return self._knobs_of(trial)

    def _knobs_of(self, trial: FrozenTrial) -> Knobs:
        params = {"tree_depth": 0} | trial.params  # Release 0.1.0 had no trees under `k: auto`.
        return self.space.choose(lambda name: self._parameters[name].decode(params))

    def _encode(self, knobs: Knobs) -> dict[str, Any]:
        encoded = (self._parameters[name].encode(value) for name, value in knobs.items())
        return {name: value for params in encoded for name, value in params.items()}

    def _with_knobs(
        self, trial: FrozenTrial, knobs: Knobs, categories: bool = False
    ) -> FrozenTrial:
        """Return a copy of `trial` whose parameters are exactly `knobs`."""
        trial = copy.copy(trial)
        if categories:
            trial.params = knobs
            values = self.space.values
            trial.distributions = {name: CategoricalDistribution(values[name]) for name in knobs}
        else:
            trial.params = self._encode(knobs)
            trial.distributions = {name: self._distributions[name] for name in trial.params}
        return trial

    def _openings(self) -> list[Knobs]:
        """No speculation, then each draft at each k, with the other knobs at their defaults."""
        values = self.space.values
        partial = [{"draft": draft, "k": k} for k, draft in product(values["k"], values["draft"])]
        knobs = [self.space.complete(each) for each in partial]
        return list({self._key(each): each for each in knobs}.values())

    def _ask(self, wanted: Knobs | None = None) -> tuple[optuna.Trial, Knobs]:
        if wanted:
            self._live.enqueue_trial(self._encode(wanted))
        trial = self._live.ask()
        return trial, self.space.choose(lambda name: self._parameters[name].suggest(trial))

    def _score(self, trial: optuna.Trial, knobs: Knobs) -> None:
        config = self.space.config(knobs)
        predicted = self.predictor.predict(config)
        trial.set_constraint("violation", predicted.violation)
        fields = config.model_dump(mode="json", include={*KNOBS})
        trial.set_user_attr(ATTRIBUTE, {"knobs": fields, "score": asdict(predicted)})
        finished = self._live.tell(trial, list(predicted.values.values()))
        with self._storing():
            self._stored.add_trial(self._with_knobs(finished, knobs, self._stores_categories))
        self.tried[self._key(knobs)] = knobs

    def _key(self, knobs: Knobs) -> str:
        return self.space.config(knobs).model_dump_json()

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
