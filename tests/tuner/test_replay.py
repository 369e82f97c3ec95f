import subprocess
import sys

import numpy as np
import pytest

from tests.conftest import ROOT
from tests.tuner.worlds import COSTS, real_and_replayed, world
from tuner.config.study import Load
from tuner.measure.scoring import queue_growth
from tuner.replay.costs import CostModel, StepLoad, Timing
from tuner.workload.windows import make_window


@pytest.mark.parametrize(
    ("change", "counter"),
    [
        ({"draft": "ngram"}, "accepted_tokens"),
        ({"k": 2}, "draft_tokens"),
        ({"prefill_chunk": 24}, "steps"),
        ({"verify_chunk": 6}, "head_passes"),
        ({"draft_kv_share": 0.05}, "draft_waits"),
        ({"draft_kv_share": 0.62}, "preemptions"),
    ],
    ids=str,
)
def test_each_knob_moves_the_engine_and_replay_together(change, counter, worker, recorded, toys):
    knobs = {"draft": toys.draft, "k": 5, "memory": "1300KiB", "verify_chunk": 32}
    before, after = (
        real_and_replayed(worker, recorded, 6, **knobs | each) for each in ({}, change)
    )
    assert before[0] == before[1]
    assert after[0] == after[1]
    assert getattr(before[0], counter) != getattr(after[0], counter)


@pytest.mark.parametrize(("k", "depth", "error"), [(4, 3, 0.02), (6, 4, 0.02), (13, 9, 0.06)])
def test_trees_replay_closely(k, depth, error, worker, recorded, toys):
    real, replayed = real_and_replayed(worker, recorded, 3, draft=toys.draft, k=k, tree_depth=depth)
    assert real.request_steps == pytest.approx(replayed.request_steps, rel=error)


@pytest.mark.parametrize("concurrency", [1, 2, 4, 16])
@pytest.mark.parametrize("match", [0, 0.4, 0.8])
def test_k_auto_is_level_with_the_best_fixed_k_or_none(match, concurrency):
    predictor = world(match=match, workload={"concurrency": concurrency})
    auto, *fixed = (
        predictor.predict(predictor.base.replace(draft="d", k=k)).values["throughput"]
        for k in ("auto", *range(9))
    )
    assert auto > 0.97 * max(fixed)


def test_k_auto_follows_a_shift_in_traffic():
    predictor, drafted = world(match=0.9), [0] * 12
    for guesses in predictor.simulator.record.guesses["d"][:6]:
        guesses.coupled = [False] * 48

    def observe(step, _):
        drafted[step[0].request.state.source] += step[0].k

    window = predictor.windows(Load("concurrency", 1))[0]
    predictor.simulator.run(predictor.base.replace(draft="d", k="auto"), window, observe)
    assert sum(drafted[2:6]) < 10
    assert min(drafted[9:]) > 35


def test_a_reused_prompt_hits_the_cache_only_in_the_prefix_it_shares(worker, recorded):
    real, _ = real_and_replayed(worker, recorded, 1, size=30)
    assert real.cached_tokens <= 3 * sum(prompt.shared for prompt in recorded.prompts)
    assert (
        real_and_replayed(worker, recorded, 1, size=30)[0] == real
    )  # nothing is left from the run before


@pytest.mark.parametrize("method", ["ratio", "block"])
def test_independent_methods_replay_in_distribution(method, worker, recorded, toys):
    prompts = [p for p in recorded.prompts if p.params.temperature == 0.9]
    hot = [
        type(p)(p.tokens, p.params.replace(seed=s, temperature=2, ignore_eos=True), "all", 0)
        for s in range(20)
        for p in prompts
    ]
    answers = worker.answer(hot, 16)
    guesses = [worker.guess(toys.draft, *pair) for pair in zip(hot, answers, strict=True)]
    simulator = recorded.simulator
    record = type(simulator.record)(hot, answers, {toys.draft: guesses})
    simulator = type(simulator)(record, simulator.costs, simulator.footprints, simulator.overlap)
    config = worker.base.replace(draft=toys.draft, k=5, verification=method)
    window = make_window(Load("concurrency", 30), recorded.workload, hot, 1024, len(hot), 0, 0)
    real, replayed = (
        worker.measure(config, window).counters,
        simulator.run(config, window).counters,
    )
    rates = [counters.accepted_tokens / counters.draft_tokens for counters in (real, replayed)]
    assert rates[0] == pytest.approx(rates[1], abs=0.05)


def test_the_fit_recovers_a_known_machine_despite_interruptions():
    rng, truth = np.random.default_rng(0), COSTS.timer("d", 16)

    def load():
        entries, k, prefill = rng.integers(1, 9), int(rng.integers(0, 5)), rng.choice([0, 0, 200])
        rows, keys = int(entries * (k + 1) + prefill), int(rng.integers(20, 9000))
        return StepLoad(
            int(entries),
            rows,
            int(2 * entries * (k > 0)),
            (k,) * entries,
            (k,) * entries,
            keys,
            0,
            0,
            0,
        )

    timings = []
    for step in (load() for _ in range(300)):
        noise = rng.normal(1, 0.02) * (4 if rng.random() < 0.05 else 1)
        timings.append(
            Timing(step, "d", 16, tuple(((i,), s * noise) for i, s in enumerate(truth(step))))
        )
    fitted = CostModel.fit(timings, padded=False).timer("d", 16)
    for step in (load() for _ in range(50)):
        assert sum(fitted(step)) == pytest.approx(sum(truth(step)), rel=0.03)


def test_plain_decoding_takes_what_arithmetic_says():
    predictor = world()
    seconds = 0.1 + 12 * 0.01 + 47 * 0.1 + 48 * 0.0021 + 1e-6 * sum(range(20, 68))
    assert predictor.predict(predictor.base).values["throughput"] == pytest.approx(48 / seconds)


def test_open_loop_latency_counts_from_the_scheduled_arrival():
    predictor = world(prompt_tokens=400, workload={"rate": 0.1})
    (window, *_) = predictor.windows(Load("rate", 0.1))
    run = predictor.simulator.run(predictor.base, window)
    assert [s.arrived for s in run.served] == pytest.approx([job.arrival for job in window.jobs])


@pytest.mark.parametrize(
    ("rate", "burstiness", "grows"), [(0.3, 1, False), (0.3, 0.2, False), (2, 1, True)]
)
def test_a_growing_queue_is_infeasible_and_a_burst_is_not(rate, burstiness, grows):
    predictor = world(workload={"rate": rate, "burstiness": burstiness}, max_batch=8)
    assert (predictor.predict(predictor.base).violation > 0) == grows
    run = predictor.simulator.run(predictor.base, predictor.windows(Load("rate", rate))[0])
    assert (queue_growth(run) > 0) == grows


def test_failing_a_request_that_the_baseline_serves_is_infeasible():
    predictor = world(prompt_tokens=400, memory="50MiB")
    starved = predictor.predict(predictor.base.replace(draft="d", draft_kv_share=0.6))
    assert (
        predictor.predict(predictor.base).violation,
        starved.constraints["failed requests"],
    ) == (0, 100)


def test_replay_imports_no_torch():
    code = "import sys, tuner.search.predictions; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)
