"""This counts how often the confirm loop is wrong, on traffic whose true speedup is known.

python -m experiments.benchmarks.verdicts [--studies N] [--rule loop|naive] [NAME ...]
"""

import argparse
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from multiprocessing import Pool
from typing import NamedTuple

import numpy as np

from experiments.simulated_engine import TTFT_LIMIT, Scenario, SimulatedEngine
from tuner.measure.scoring import latencies, percentile
from tuner.measure.statistics import Estimate, Ratio
from tuner.storage.result import CLOSE, Interval, Verdict
from tuner.workload.runs import Run

_FAST = Scenario(rare_share=0.15, rare_time=1 / 3)
_SLOW = Scenario(rare_share=0.1, rare_time=1.45)
_SLO = Scenario(requests=4, over_limit=0.05, seconds=1800)
_LAUNCHED = Scenario(launch_noise=0.08, replay_slope=None, seconds=1500)
SCENARIOS = {
    "rare-fast": _FAST,
    "rare-fast-1.05": replace(_FAST, speedup=1.05),
    "rare-fast-1.3": replace(_FAST, speedup=1.3),
    "rare-slow": _SLOW,
    "noise": Scenario(noise=0.05),
    "spikes": Scenario(noise=0.03, spikes=0.08),
    "slo-0.8": replace(_SLO, speedup=0.8),
    "slo-1.3": replace(_SLO, speedup=1.3),
    "slo-missed": replace(_SLO, speedup=1.3, over_limit=0.1),
    "noise-1.3": Scenario(speedup=1.3, noise=0.05),
    "wrong-replay": replace(_FAST, variety=0.2, replay_slope=2, prompts=60, seconds=150),
    "unsteady": Scenario(variety=0.2, noise=0.08, pauses=0.02, shift=2),
    "unreplayed-rare-fast": replace(_FAST, replay_slope=None),
    "unreplayed-rare-slow": replace(_SLOW, replay_slope=None),
    "launches": replace(_LAUNCHED, variety=0.2),
    "launches-1.8": replace(_LAUNCHED, variety=0.2, launch_noise=0.03, speedup=1.8),
}


class Judged(NamedTuple):
    verdict: Verdict
    speedup: Interval
    met: bool  # whether the winner is reported to meet the SLO
    rounds: int


class Rates(NamedTuple):
    wrong: float
    coverage: float
    met: float
    verdicts: dict[str, float]
    rounds: float


def by_loop(engine: SimulatedEngine) -> Judged:
    loop = engine.loop()
    loop.run()
    analysis = loop.final()
    speedup = analysis.interval(analysis.best_speculative, analysis.baseline)
    met = analysis.slo(analysis.best) == "met"
    return Judged(analysis.verdict, speedup, met, len(analysis.rounds))


def by_naive_rule(engine: SimulatedEngine) -> Judged:
    """Judge as release 0.1.0 did, as a control.

    That rule takes a t interval over the rounds alone, and looks after each from the sixth on. It
    calls a tie wherever the interval holds 1, and uses plain percentiles.
    """
    size, sides = engine.scenario.requests, (list[Run](), list[Run]())
    for rounds in range(1, 25):
        for index, runs in enumerate(sides):
            runs.append(engine.serve(index, list(range(rounds * size, (rounds + 1) * size))))
        if rounds >= 6:
            tables = ([[(sum(s.tokens for s in r.served), r.seconds)] for r in x] for x in sides)
            ratio = Ratio.of(*map(np.array, list(tables)[::-1]))
            estimate = Estimate(ratio.centre, rounds, ratio.error)
            if abs(ratio.centre) > estimate.half_width(0.01):
                break
    waits = (latencies([each for run in runs for each in run.served])["ttft"] for runs in sides)
    met = [not engine.study.slo or percentile(each, 95) <= TTFT_LIMIT for each in waits]
    verdict: Verdict = "speculate" if ratio.centre > 0 else "no_speculation"
    if not all(met):
        verdict = "speculate" if met[1] else "no_speculation" if met[0] else "infeasible"
    elif abs(ratio.centre) < estimate.half_width(0.05):
        verdict = "tie"
    return Judged(verdict, estimate.interval(0.05), any(met), rounds)


def is_wrong(verdict: Verdict, scenario: Scenario) -> bool:
    feasible, speedup = (scenario.over_limit or 0) <= 0.05, scenario.speedup
    right = {
        "speculate": feasible and speedup > 1,
        "no_speculation": feasible and speedup < 1,
        "tie": feasible and 1 - CLOSE < speedup < 1 + CLOSE,
        "infeasible": not feasible,
        "unconfirmed": True,
    }
    return not right[verdict]


def rates(scenario: Scenario, studies: int, rule: Callable[..., Judged] = by_loop) -> Rates:
    judged = [rule(SimulatedEngine(scenario, seed)) for seed in range(studies)]
    ends = [(each.speedup.low or 0, each.speedup.high or np.inf) for each in judged]
    counts = Counter(each.verdict for each in judged)
    return Rates(
        wrong=sum(is_wrong(each.verdict, scenario) for each in judged) / studies,
        coverage=sum(low <= scenario.speedup <= high for low, high in ends) / studies,
        met=sum(each.met for each in judged) / studies,
        verdicts={verdict: count / studies for verdict, count in counts.most_common()},
        rounds=float(np.mean([each.rounds for each in judged])),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(SCENARIOS))
    parser.add_argument("--studies", type=int, default=1000)
    parser.add_argument("--rule", choices=["loop", "naive"], default="loop")
    options = parser.parse_args()
    rule = by_loop if options.rule == "loop" else by_naive_rule
    scenarios = [SCENARIOS[name] for name in options.names]
    with Pool() as pool:
        results = pool.imap(partial(rates, studies=options.studies, rule=rule), scenarios)
        for name, scenario, found in zip(options.names, scenarios, results, strict=True):
            verdicts = ", ".join(
                f"{verdict} {share:.1%}" for verdict, share in found.verdicts.items()
            )
            met = "" if scenario.over_limit is None else f", SLO met {found.met:.1%}"
            print(
                f"{name}: wrong {found.wrong:.1%}, covered {found.coverage:.1%}{met}, "
                f"{found.rounds:.1f} rounds ({verdicts})",
                flush=True,
            )


if __name__ == "__main__":
    main()
