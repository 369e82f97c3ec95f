"""The confirm loop and its statistics, on a simulated engine whose truth is known."""

import math
from dataclasses import replace

import numpy as np
import pytest
import scipy
from hypothesis import given
from hypothesis import strategies as st

from experiments.benchmarks.verdicts import SCENARIOS, by_naive_rule, rates
from experiments.simulated_engine import Scenario, SimulatedEngine
from tuner.config.study import Study
from tuner.measure import slo, statistics
from tuner.measure.results import acceptance_by_position, judged_finalists
from tuner.measure.scoring import score
from tuner.measure.statistics import ErrorTerm, Estimate, Ratio
from tuner.measure.verdict import by_objective
from tuner.storage.result import Difference
from tuner.workload.runs import Run, Served

STUDY = Study(target="t")
QUIET = Scenario(noise=0.005)
LAUNCHED = replace(QUIET, launch_noise=0.002, replay_slope=None, requests=8, seconds=9000)


def confirm(engine, **options):
    loop = engine.loop()
    stop = loop.run(**options)
    return loop, loop.final(), stop


def slowed(engine, factor):
    """Make each run take `factor(finalist, its count of runs so far)` times as long."""
    serve, counts = engine.serve, [0, 0, 0]

    def slow(index, prompts, launch=1):
        counts[index] += 1
        return serve(index, prompts, launch * factor(index, counts[index] - 1))

    engine.serve = slow
    return engine


def holds(found):
    return found.wrong <= 0.05 and found.coverage >= 0.93


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("rare-fast", marks=pytest.mark.slow),
        pytest.param("rare-slow", marks=pytest.mark.slow),
        "unreplayed-rare-slow",
    ],
)
def test_error_rates_hold_where_the_old_rule_fails(name):
    assert holds(rates(SCENARIOS[name], 80))
    assert not holds(rates(SCENARIOS[name], 80, by_naive_rule))


def test_a_missed_percentile_is_not_reported_as_met():
    assert rates(SCENARIOS["slo-missed"], 40).met <= 0.05
    assert rates(SCENARIOS["slo-missed"], 40, by_naive_rule).met > 0.05


def test_a_real_gain_is_found_early():
    found = rates(SCENARIOS["noise-1.3"], 40)
    assert found.verdicts["speculate"] >= 0.9
    assert found.rounds < 12


@pytest.mark.parametrize("scenario", [QUIET, LAUNCHED], ids=["interleaved", "bracketed"])
@pytest.mark.parametrize(
    ("speedup", "verdict", "best"),
    [(1.5, "speculate", 1), (0.7, "no_speculation", 0), (1, "tie", 0)],
)
def test_a_clear_answer_stops_early_and_equals_go_to_the_simpler(scenario, speedup, verdict, best):
    _, analysis, stop = confirm(SimulatedEngine(replace(scenario, speedup=speedup), 0))
    assert (analysis.verdict, analysis.best, stop) == (verdict, best, "settled")
    assert len(analysis.rounds) < 24
    assert analysis.interval(1, 0).value == pytest.approx(speedup, rel=0.02)


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [
        (0.96, 1.04, "tie"),
        (1.01, 1.04, "tie"),
        (0.97, 1.06, "unconfirmed"),
        (0.12, 47.8, "unconfirmed"),
        (0.67, 2.75, "unconfirmed"),
        (1.01, 1.2, "speculate"),
        (0.9, 0.99, "no_speculation"),
    ],
)
def test_a_tie_is_shown_to_be_close(low, high, verdict):
    deviation = math.log(high / low) / 2 / 1.96
    speedup = Estimate(math.log(low * high) / 2, 10, ErrorTerm(deviation**2))
    assert by_objective(speedup, 0.05) == verdict


def test_an_unconfirmed_study_estimates_what_would_settle_it():
    settled = []
    for seed in range(10):
        engine = SimulatedEngine(Scenario(speedup=1.12, noise=0.08, seconds=10**5), seed, rounds=5)
        loop, analysis, stop = confirm(engine)
        if analysis.verdict == "unconfirmed" and analysis.speedup.centre > 0.08:
            rounds, seconds = loop.to_settle(analysis)
            assert (stop, 9 < seconds / rounds < 19) == ("rounds", True)  # Each config takes 5 s.
            engine.study = engine.study.replace(search={"rounds": 5 + 2 * rounds})
            settled.append(confirm(engine)[1].verdict == "speculate")
    assert len(settled) > 2
    assert np.mean(settled) > 0.6


def test_too_few_prompts_for_their_variety_cannot_be_settled_by_rounds():
    loop, analysis, _ = confirm(SimulatedEngine(Scenario(variety=0.6, prompts=30), 1))
    assert (analysis.verdict, loop.to_settle(analysis)) == ("unconfirmed", None)


def test_each_resumed_run_pays_for_its_look():
    engine, alphas = SimulatedEngine(Scenario(noise=0.15, seconds=100), 0), []
    for _ in range(3):
        loop, analysis, stop = confirm(engine)
        alphas.append(analysis.alpha)
        assert (stop, loop.final().alpha) == ("budget", analysis.alpha)
    assert alphas == pytest.approx([0.035, 0.035 / 4, 0.035 / 9])


@pytest.mark.parametrize("scenario", [QUIET, LAUNCHED], ids=["interleaved", "bracketed"])
def test_asking_for_more_measures_on_after_a_tie(scenario):
    engine = SimulatedEngine(scenario, 0)
    before = len(confirm(engine)[1].rounds)
    engine.launches_left = 10
    assert len(confirm(engine)[1].rounds) == before
    assert len(confirm(engine, more=True)[1].rounds) > before


def test_a_finalist_that_joins_late_is_paired_only_with_rounds_of_its_own():
    engine = slowed(SimulatedEngine(QUIET, 0), lambda index, _: [1, 1.2, 0.7][index])
    late = engine.measurements.finalists.pop()
    first = confirm(engine)[1]
    engine.measurements.finalists.append(late)
    analysis = confirm(engine)[1]
    assert (first.verdict, analysis.verdict, analysis.best) == ("no_speculation", "speculate", 2)
    assert analysis.speedup.rounds == len(analysis.rounds) - len(first.rounds)


def test_speculation_is_not_ruled_out_while_a_finalist_waits():
    engine = SimulatedEngine(replace(QUIET, speedup=0.7), 0, rounds=6)
    engine.measurements.waiting.append(engine.measurements.finalists.pop())
    assert confirm(engine)[1].verdict == "unconfirmed"


def test_a_config_that_changed_an_answer_or_could_not_run_cannot_win():
    engine = SimulatedEngine(replace(QUIET, speedup=2), 0)
    _, first, second = engine.measurements.finalists
    first.equality.add(Difference(position=3, margin=2, tolerance=0.1, fault=True))
    second.failure = "out of memory"
    analysis = confirm(engine)[1]
    assert (analysis.verdict, analysis.best, analysis.speedup) == ("no_speculation", 0, None)


@pytest.mark.parametrize("scenario", [QUIET, LAUNCHED], ids=["interleaved", "bracketed"])
@pytest.mark.parametrize("run", [0, 3])
def test_a_round_with_a_pause_is_dropped_and_redone(scenario, run):
    engine = SimulatedEngine(scenario, 0)
    analysis = confirm(slowed(engine, lambda *which: 12 if which == (0, run) else 1))[1]
    assert (analysis.verdict, engine.measurements.disturbed) == ("tie", 1)
    assert analysis.rounds == engine.measurements.rounds


def test_a_prompt_that_is_slow_twice_is_kept():
    scenario = replace(QUIET, rare_share=0.2, rare_time=2.5, replay_slope=None, requests=1)
    engine = SimulatedEngine(scenario, 0)
    analysis = confirm(engine)[1]
    slowest = max(each.runs[1][0].seconds / each.runs[0][0].seconds for each in analysis.rounds)
    assert (engine.measurements.disturbed, slowest) == (0, pytest.approx(2.5, rel=0.05))


def test_rounds_at_another_speed_of_the_machine_are_not_pooled():
    """While it is busy, speculation also seems twice as good as it is."""
    engine = SimulatedEngine(replace(QUIET, seconds=2000), 0)
    slowed(engine, lambda index, _: 1 if len(engine.measurements.rounds) > 1 else [6, 3, 3][index])
    analysis = confirm(engine)[1]
    assert (analysis.verdict, analysis.rounds) == ("tie", engine.measurements.rounds[2:])


def test_a_block_whose_baselines_disagree_is_not_pooled():
    """The first launch runs on a busy machine, and only it misses the SLO."""
    engine = SimulatedEngine(replace(LAUNCHED, over_limit=1e-6), 0)
    slowed(engine, lambda index, _: 10 if engine.launches_left == 9 else 1)
    analysis = confirm(engine)[1]
    assert 0 not in {each.block for each in analysis.rounds}
    assert analysis.verdict in ("tie", "unconfirmed")
    assert analysis.interval(1, 0).value == pytest.approx(1, abs=0.02)


def test_the_noise_of_launches_widens_the_interval():
    assert rates(SCENARIOS["launches"], 40).coverage >= 0.93
    assert rates(SCENARIOS["launches-1.8"], 20).verdicts == {"speculate": 1}


def outcome(over, total, key="ttft_p95", size=1):
    served = [Served(0, 2 if index < over else 0.5, 3, 5) for index in range(total)]
    passes = [[Run(served[start : start + size], 0, 3)] for start in range(0, total, size)]
    return slo.outcomes(STUDY.replace(slo={key: "1s"}), [passes])[key]


@pytest.mark.parametrize(
    ("over", "total", "key", "expected"),
    [
        (0, 58, "ttft_p95", "unknown"),
        (0, 59, "ttft_p95", "met"),
        (0, 298, "ttft_p99", "unknown"),
        (0, 299, "ttft_p99", "met"),
        (1, 20, "ttft_p95", "unknown"),
        (5, 20, "ttft_p95", "missed"),
        (5, 100, "ttft_p95", "unknown"),
    ],
)
def test_a_limit_has_three_outcomes(over, total, key, expected):
    assert outcome(over, total, key) == expected


def test_one_burst_of_slow_requests_proves_less_than_as_many_apart():
    assert (outcome(20, 200), outcome(20, 200, size=20)) == ("missed", "unknown")


@given(st.integers(1, 500).flatmap(lambda n: st.tuples(st.integers(0, n - 1), st.just(n))))
def test_the_bound_is_exact(counts):
    bound = statistics.upper_bound(*counts, 0.05)
    assert scipy.stats.binom.cdf(*counts, bound) == pytest.approx(0.05)


@given(st.integers(0, 10**6), st.floats(0.1, 10))
def test_a_ratio_does_not_depend_on_the_machines_speed_or_on_the_order(seed, factor):
    ours, theirs = np.random.default_rng(seed).uniform(1, 3, (2, 5, 2, 2))
    ratio, turned = Ratio.of(ours, theirs), Ratio.of(theirs * [1, factor], ours * [1, factor])
    assert (-turned.centre, *turned.error) == pytest.approx((ratio.centre, *ratio.error))


def with_waits(speedup, shares, rounds=24):
    """Each finalist misses `ttft_p95` on its own share of the requests."""
    scenario = replace(QUIET, speedup=speedup, over_limit=0.05, requests=5, seconds=10**5)
    engine = SimulatedEngine(scenario, 0, rounds)
    serve, sent = engine.serve, [0, 0, 0]

    def waiting(index, prompts, factor=1):
        run = serve(index, prompts, factor)
        for place, request in enumerate(run.served):
            sent[index] += 1
            late = int(sent[index] * shares[index]) > int((sent[index] - 1) * shares[index])
            run.served[place] = request._replace(first_token=request.arrived + (1 if late else 0.1))
        return run

    engine.serve = waiting
    return engine


@pytest.mark.parametrize(
    ("speedup", "shares", "verdict", "best"),
    [
        (0.8, (0.5, 0, 0), "speculate", 1),  # A proven difference overrules the objective,
        (1.3, (0, 0.5, 0.5), "no_speculation", 0),
        (1.3, (0, 0.07, 0.07), "unconfirmed", 1),  # and a possible one does not.
        (0.8, (0.07, 0, 0), "unconfirmed", 0),
        (1.3, (0.07, 0, 0), "speculate", 1),
        (1.3, (0, 0.5, 0), "speculate", 2),
        (1.3, (0.5, 0.5, 0.5), "infeasible", None),
    ],
)
def test_the_slo_and_the_objective_decide_together(speedup, shares, verdict, best):
    engine = with_waits(speedup, shares)
    analysis = confirm(engine)[1]
    assert (analysis.verdict, best in (None, analysis.best)) == (verdict, True)
    expected = {0: "met", 0.07: "unknown", 0.5: "missed"}[shares[analysis.best]]
    assert judged_finalists(engine.traffic, analysis)[analysis.best].slo == {"ttft_p95": expected}


@pytest.mark.parametrize(("speedup", "verdict"), [(1.3, "unconfirmed"), (0.8, "no_speculation")])
def test_an_overload_that_is_only_predicted_does_not_overrule_a_measurement(speedup, verdict):
    engine = SimulatedEngine(replace(QUIET, speedup=speedup), 0, rounds=8)
    for finalist in engine.measurements.finalists[1:]:
        finalist.overloaded = True
    analysis = confirm(engine)[1]
    assert (analysis.verdict, analysis.best) == (verdict, 0)


def test_a_trees_acceptance_ends_at_its_depth():
    run, config = Run([], 0, 1), STUDY.base_config.replace(draft="d", k=4, tree_depth=2)
    run.counters.by_drafted[4], run.counters.by_accepted[:3] = 4, [1, 2, 1]
    assert acceptance_by_position(config, [run]) == [0.75, 0.25]


def test_figures_of_a_known_run():
    study = STUDY.replace(slo={"ttft_p50": "1.5s", "tpot_p99.9": "1s"}, objective="goodput")
    run = Run([Served(0, 1, 3, 5), Served(1, 3, 4, 3), Served(2, 3, 8, 2)], 0, 8)
    result = score(study, [[run]])
    (figures,) = result.loads.values()
    assert (figures["throughput"], figures["latency"], figures["goodput"]) == (10 / 8, 4, 1 / 8)
    assert (figures["ttft_p50"], figures["tpot_p99.9"]) == (1, 5)
    assert result.constraints["tpot_p99.9"] == 4
