import numpy as np
import pytest

from tuner import statistics
from tuner.arm import Arm
from tuner.result import Difference
from tuner.runs import Run, Served
from tuner.scoring import cannot_run, score
from tuner.space import complexity
from tuner.spec import Study
from tuner.standings import judge

STUDY = Study(target="t")
WITH_SLO = STUDY.replace(slo={"e2e_p95": "1s"})


def arms(seconds, rounds=8, noise=0.01, requests=4, seed=1):
    """A baseline, then drafts of k = 1, 2, ..., whose requests take about `seconds`."""
    rng, made = np.random.default_rng(seed), []
    difficulty = rng.uniform(0.7, 1, rounds)
    for k, each in enumerate(seconds):
        config = STUDY.base_config.replace(draft="d" if k else "none", k=k)
        times = each * difficulty * rng.lognormal(0, noise, rounds)
        runs = [[Run([Served(0, t / 2, t, 10)] * requests, 0, t)] for t in times]
        made.append(Arm({}, config, complexity(config, 0), cannot_run(STUDY), rounds=runs))
    return made


@pytest.mark.parametrize(
    ("study", "seconds", "rounds", "verdict", "best"),
    [
        (STUDY, [2, 1.5, 1], 8, "speculate", 2),
        (STUDY, [2, 1.001, 1], 8, "speculate", 1),  # a tie goes to the simpler
        (STUDY, [1, 1.2, 1.4], 8, "no_speculation", 0),
        (STUDY, [1, 1], 8, "tie", 0),
        (STUDY, [1], 8, "no_speculation", 0),
        (STUDY, [2, 1], 2, "unconfirmed", 1),
        (STUDY.replace(objective="latency"), [2, 1], 8, "speculate", 1),
        (WITH_SLO, [3, 2, 2.5], 8, "infeasible", 1),
        (WITH_SLO, [2, 0.5], 8, "speculate", 1),
        (WITH_SLO, [2, 0.5], 4, "unconfirmed", 1),  # 16 requests cannot speak for a p95
        (WITH_SLO.replace(objective="goodput"), [2, 0.5], 8, "speculate", 1),
    ],
)
def test_verdicts(study, seconds, rounds, verdict, best):
    field = arms(seconds, rounds)
    standing = judge(study, field)
    assert (standing.verdict, standing.best) == (verdict, field[best])
    if verdict == "unconfirmed":
        assert not standing.settled


def test_a_config_that_changed_an_answer_or_ran_out_of_memory_cannot_win():
    field = arms([2, 1.5, 1, 0.5])
    field[3].equality.add(Difference(position=3, margin=2, tolerance=0.1, fault=True))
    field[2].failure = "out of memory"
    assert judge(STUDY, field).best is field[1]


def test_launches_of_the_baseline_that_disagree_show_as_drift():
    field = arms([1.3, 1], noise=0)
    assert judge(STUDY, field).verdict == "speculate"
    field[0].again = arms([2.6], noise=0)[0].rounds
    standing = judge(STUDY, field)
    assert (standing.verdict, standing.drift) == ("tie", pytest.approx(2))


def test_a_trees_acceptance_ends_at_its_depth():
    (_, arm) = arms([2, 1], rounds=1)
    arm.config = arm.config.replace(k=4, tree_depth=2)
    counters = arm.rounds[0][0].counters
    counters.by_drafted[4], counters.by_accepted[:3] = 4, [1, 2, 1]
    assert arm.finalist(STUDY, None).measured_acceptance_by_position == [0.75, 0.25]


def test_measuring_goes_on_while_the_interval_is_wide():
    assert judge(STUDY, arms([1.1, 1], noise=0.01)).settled
    assert not judge(STUDY, arms([1.1, 1], noise=0.2)).settled


def table(rng, configs, rounds):
    seconds = rng.uniform(1, 3, rounds) * rng.lognormal(0, 0.1, (configs, rounds))
    return np.stack([np.full_like(seconds, 10), seconds], -1)[:, :, None]


def test_the_interval_covers_the_truth_with_few_rounds():
    rng = np.random.default_rng(0)
    false_alarms = [statistics.separated(statistics.speedup(*table(rng, 2, 4))) for _ in range(600)]
    assert 0.02 < np.mean(false_alarms) < 0.08


def test_picking_the_winner_does_not_inflate_its_speedup():
    rng, naive, reported = np.random.default_rng(0), [], []
    for _ in range(200):
        equal, drafts = table(rng, 7, 5), range(1, 7)
        naive.append(statistics.speedup(equal[statistics.pick(equal, drafts)], equal[0]).value)
        reported.append(statistics.speedup(statistics.held_out(equal, drafts), equal[0]).value)
    assert np.mean(naive) > 1.04
    assert np.mean(reported) == pytest.approx(1, abs=0.015)


def test_figures_of_a_known_run():
    study = STUDY.replace(slo={"ttft_p50": "1.5s", "tpot_p99.9": "1s"}, objective="goodput")
    run = Run([Served(0, 1, 3, 5), Served(1, 3, 4, 3), Served(2, 3, 8, 2)], 0, 8)
    result = score(study, [[run]])
    (figures,) = result.loads.values()
    assert (figures["throughput"], figures["latency"], figures["goodput"]) == (10 / 8, 4, 1 / 8)
    assert (figures["ttft_p50"], figures["tpot_p99.9"], result.constraints["tpot_p99.9"]) == (
        1,
        5,
        4,
    )
    assert result.unproven == ["tpot_p99.9", "ttft_p50"]
