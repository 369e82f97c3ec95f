"""Optuna sees each ordered knob as an integer or a float, so that it learns from nearby values."""

import math
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

_NUMBER = "number"
_LINEAR = ("k", "busy_k", "tree_depth")  # Other knobs take a log scale, unless they can be 0.


class Parameter:
    """This turns one knob's allowed values into Optuna's parameters, and back.

    A sampled number is rounded to the nearest allowed one. If the knob also has values that are
    not numbers, such as `k: auto`, a categorical `NAME_kind` chooses first.
    """

    def __init__(self, name: str, values: list[Any]) -> None:
        self._name, self._kind, self._values = name, f"{name}_kind", values
        self._numbers = [value for value in values if isinstance(value, int | float)]
        others = [value for value in values if value not in self._numbers]
        self.distributions: dict[str, BaseDistribution] = {}
        if not self._numbers:
            self.distributions[name] = CategoricalDistribution(others)
            return
        if others:
            self.distributions[self._kind] = CategoricalDistribution([*others, _NUMBER])
        low, high = min(self._numbers), max(self._numbers)
        self._log = low > 0 and name not in _LINEAR
        if isinstance(low, int) and isinstance(high, int):
            self.distributions[name] = IntDistribution(low, high, log=self._log)
        else:
            self.distributions[name] = FloatDistribution(low, high, log=self._log)

    def suggest(self, trial: optuna.Trial) -> Any:
        if self._kind in self.distributions:
            kind = self._sample(trial, self._kind)
            if kind != _NUMBER:
                return kind
        return self._nearest(self._sample(trial, self._name))

    def encode(self, value: Any) -> dict[str, Any]:
        """Return the parameters that stand for `value`."""
        if self._kind not in self.distributions:
            return {self._name: value}
        if value in self._numbers:
            return {self._kind: _NUMBER, self._name: value}
        return {self._kind: value}

    def decode(self, params: dict[str, Any]) -> Any:
        """Return the value that a trial's parameters stand for, or raise if there is none."""
        kind = params.get(self._kind, _NUMBER)
        value = params[self._name] if kind == _NUMBER else kind
        return self._nearest(value)

    def _nearest(self, value: Any) -> Any:
        if value in self._values:
            return value
        scale = math.log if self._log else float
        return min(self._numbers, key=lambda number: abs(scale(number) - scale(value)))

    def _sample(self, trial: optuna.Trial, name: str) -> Any:
        match self.distributions[name]:
            case IntDistribution(low=low, high=high, log=log):
                return trial.suggest_int(name, low, high, log=log)
            case FloatDistribution(low=low, high=high, log=log):
                return trial.suggest_float(name, low, high, log=log)
            case CategoricalDistribution(choices=choices):
                return trial.suggest_categorical(name, choices)
