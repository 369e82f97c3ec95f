"""This compares the search with plain TPE and with itself without polishing, in the same time.

    python -m experiments.benchmarks.search STUDY_DIR ... [--seeds N] [--trials N]

Each study must have a draft model. The whole search runs first, with its polishing, and every other
method then gets as long. A figure is the best predicted objective that a method found, as a share
of the best that any found under that load.
"""

import argparse
import math
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import product
from multiprocessing import Pool
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from tuner.report.view import StudyView
from tuner.search.optimizer import Search
from tuner.search.shortlist import Shortlist
from tuner.search.space import Space
from tuner.storage.folder import StudyFolder

LOADS: dict[str, dict[str, Any]] = {
    "1 at a time": {"concurrency": 1},
    "1 and 8, in 400 MiB": {"concurrency": [1, 8], "memory": "400MiB"},
    "1 and 16": {"concurrency": [1, 16]},
    "0.3 requests/s": {"rate": 0.3, "requests": 48, "objective": "latency"},
}


class PlainTpe(Search):
    def run(self, trials: int, deadline: float = math.inf, on_trial: Any = None) -> None:
        """Start from the same openings, and then take whatever TPE proposes."""
        openings = self._openings()
        while time.time() < deadline:
            trial, knobs = self._ask(openings.pop(0) if openings else None)
            if self._key(knobs) not in self.tried:
                self._score(trial, knobs)
                continue
            predicted = self.predictor.predict(self.space.config(knobs))
            trial.set_constraint("violation", predicted.violation)
            self._live.tell(trial, list(predicted.values.values()))


METHODS: dict[str, type[Search]] = {
    "no polishing": Search,
    "plain TPE": PlainTpe,
}


class Found(NamedTuple):
    merit: float
    configs: int
    seconds: float


def find(
    study: Path, load: str, seed: int, method: type[Search], trials: int, seconds: float | None
) -> Found:
    """Search for `seconds`. Without those, search for `trials` and then polish."""
    stored, settings = StudyView.of(study).predictor, dict(LOADS[load])
    assert stored
    base = stored.base.replace(memory=settings.pop("memory", stored.base.memory))
    predictor = replace(stored.with_load(**settings), base=base)
    space = Space(
        predictor.study, base, predictor.study.workload.largest_batch(base.max_batch), False
    )
    with tempfile.TemporaryDirectory() as folder:
        seeded = replace(predictor, study=predictor.study.replace(seed=seed))
        search = method(StudyFolder(Path(folder)), "s", space, seeded)
        search.predictor, start = predictor, time.time()  # Only the sampler takes the seed.
        search.run(10**9 if seconds else trials, start + (seconds or math.inf))
    shortlist, tried = Shortlist(space, predictor), list(search.tried.values())
    found = tried if seconds else shortlist.finalists(tried, 2)
    violation, merit = max(map(shortlist.rank, found))
    return Found(0 if violation else merit, len(tried), time.time() - start)


def compare(trials: int, case: tuple[Path, str, int]) -> dict[str, Found]:
    whole = find(*case, Search, trials, None)
    others = {name: find(*case, METHODS[name], trials, whole.seconds) for name in METHODS}
    return {"the whole search": whole, **others}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--trials", type=int, default=320)
    options = parser.parse_args()
    cases = list(product(options.studies, LOADS, range(options.seeds)))
    with Pool() as pool:
        results = pool.map(partial(compare, options.trials), cases, 1)
    best: dict[tuple[Path, str], float] = defaultdict(float)
    for (study, load, _), result in zip(cases, results, strict=True):
        best[study, load] = max(best[study, load], *(found.merit for found in result.values()))
    for method in results[0]:
        founds = [result[method] for result in results]
        shares = [found.merit / best[case[:2]] for case, found in zip(cases, founds, strict=True)]
        print(
            f"{method}: mean {mean(shares):.3f}, worst {min(shares):.3f}, "
            f"{mean(found.configs for found in founds):.0f} configs "
            f"in {mean(found.seconds for found in founds):.1f} s"
        )


if __name__ == "__main__":
    main()
