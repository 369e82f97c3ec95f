"""Studies on an external engine: whole ones against a stand-in server, and their parts."""

import io
import shutil
import sys
from collections import Counter
from contextlib import redirect_stdout
from functools import partial

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML

from runtime import EngineConfig, UserError
from tests.conftest import ROOT
from tests.tuner.worlds import world
from tuner.backends.external import equality
from tuner.backends.external.acceptance import read_counters, synthesize_hits, unread_figures
from tuner.backends.external.calibration import step_seconds
from tuner.backends.external.client import StreamedReply
from tuner.backends.external.launch import LaunchError
from tuner.backends.external.launches import Launches
from tuner.backends.external.setup import base_file
from tuner.backends.external.worker import ExternalWorker
from tuner.backends.hardware import core_count
from tuner.commands.export import export_study
from tuner.commands.options import RunOptions
from tuner.commands.run import run_study
from tuner.config.study import Study
from tuner.engines.metrics import Reading, parse_page
from tuner.measure.results import acceptance_by_position
from tuner.measure.rounds import Measurements
from tuner.measure.scoring import summarise
from tuner.replay.costs import CostModel, StepLoad, Timing, steady_load
from tuner.replay.policy import ExternalPolicy
from tuner.replay.simulator import Simulator
from tuner.report.html import write_report
from tuner.report.view import StudyView
from tuner.storage.files import yaml_text
from tuner.storage.folder import StudyFolder
from tuner.workload.runs import Run

COMMAND = [sys.executable, str(ROOT / "tests/tuner/stand_in.py")]
KEY = "hunter2-hunter2"


def write_study(toys, folder, search=None, **engine):
    study = {
        "target": toys.target,
        "engine": {"name": "vllm", "command": COMMAND, **engine},
        "workload": {"max_tokens": 24, "record": 6, "requests": 3},
        "search": {"draft": toys.draft, "k": [1, 2, 4], "prefill_chunk": 256, "rounds": 4}
        | {"finalists": 1, **(search or {})},
    }
    (folder / "study.yaml").write_text(yaml_text(study))
    return folder / "study.yaml"


@pytest.fixture
def study_file(toys, tmp_path):
    return partial(write_study, toys, tmp_path)


@pytest.fixture(scope="module")
def finished(toys, tmp_path_factory):
    """This is a study that has run once on a user's own file, with what it printed."""
    folder = tmp_path_factory.mktemp("finished")
    (folder / "base.yaml").write_text(
        f"# Ours.\nmodel: {toys.target}\napi_key: {KEY}\nstep-seconds: 0.03  # why\nport: 9\n"
    )
    with redirect_stdout(io.StringIO()) as said:
        path = write_study(toys, folder, base="base.yaml")
        assert run_study(path, folder / "out", RunOptions()) == 0
    return folder, said.getvalue()


def children():
    return [
        each
        for each in psutil.Process().children(recursive=True)
        if "stand_in" in str(each.cmdline())
    ]


def test_a_study_tunes_the_users_file_and_keeps_its_secret(finished, toys, tmp_path):
    folder, said = finished
    path, out = folder / "study.yaml", folder / "out"
    result, original = StudyFolder(out).result(), (folder / "base.yaml").read_text()
    assert "To change in your vllm config" in said
    assert (result.verdict, result.engine, result.launches) == ("speculate", "vllm", 8)
    assert result.speedup_over_current.low > 1
    assert [line.partition(":")[0] for line in result.changes] == ["+ speculative-config"]
    assert result.winner.equality.identical == result.winner.equality.compared == 12
    figures = result.winner.measured_figures["1 at a time"]
    assert 1 < figures["acceptance_length"] < 5
    assert (figures["cache_hit_rate"], figures["draft_waits"], figures["preemptions"]) == (
        None,
        None,
        0,
    )
    assert StudyView.of(out).predictor.simulator.policy.corrections.keys() == {"none", toys.draft}
    assert not children()

    export_study(out, "vllm", tmp_path / "v.yaml", unverified=False)
    exported = (tmp_path / "v.yaml").read_text()
    assert original in exported
    assert YAML().load(exported)["speculative-config"]["model"] == toys.draft
    assert (tmp_path / "v.yaml").stat().st_mode & 0o077 == 0
    with pytest.raises(UserError, match=f"tuner run {path} --engine sglang --out {out}-sglang"):
        export_study(out, "sglang", None, unverified=False)
    report = write_report(out, tmp_path / "report.html", with_text=True)
    assert "does not say which they were" in report.read_text()
    assert 'class="accepted"' not in report.read_text()
    shown = [report, out / "result.json", out / "progress.json", *out.glob("launches/*.log")]
    assert KEY not in said + "".join(file.read_text() for file in shown)


@pytest.mark.slow
def test_a_finished_study_takes_one_launch_and_measures_more_only_when_asked(finished, toys):
    folder, _ = finished
    path, out = folder / "study.yaml", shutil.copytree(folder / "out", folder / "again")
    result = StudyFolder(out).result()
    assert run_study(path, out, RunOptions()) == 0
    again = StudyFolder(out).result()
    assert (again.launches, again.speedup) == (9, result.speedup)
    assert "4 measured rounds from" in " ".join(again.notes)
    write_study(toys, folder, {"rounds": 6}, base="base.yaml")
    assert run_study(path, out, RunOptions()) == 0
    assert StudyFolder(out).result().winner.rounds == 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variable", "value", "same_study"), [("VERSION", "0.33.0", False), ("SLOWDOWN", "2", True)]
)
def test_an_engine_with_a_new_version_or_speed_is_measured_again(
    variable, value, same_study, study_file, tmp_path, monkeypatch
):
    search, out = {"draft": "none", "rounds": 3}, tmp_path / "out"
    path = study_file(search, flags={"step-seconds": 0.01}, launches=4)
    assert run_study(path, out, RunOptions()) == 0
    first = StudyFolder(out).result()
    assert (first.stopped_by, first.launches) == ("launches", 3)
    monkeypatch.setenv(f"STAND_IN_{variable}", value)
    assert run_study(path, out, RunOptions()) == 0
    second = StudyFolder(out).result()
    assert (second.study == first.study, second.measured_at > first.measured_at) == (
        same_study,
        True,
    )
    assert second.versions["vllm"] == ("0.32.0" if same_study else value)
    assert len(list(out.glob("cache/profile-*"))) == 2
    assert second.winner.rounds == first.winner.rounds


def test_a_launch_that_fails_once_is_tried_again(study_file, tmp_path, monkeypatch):
    (tmp_path / "busy").touch()
    monkeypatch.setenv("STAND_IN_BUSY", str(tmp_path / "busy"))
    study = Study.load(study_file())
    launches, worker = (
        Launches(base_file(study), StudyFolder(tmp_path)),
        ExternalWorker(study.engine),
    )
    try:
        assert launches.run(worker, study.base_config, {}, lambda seen: seen.version) == "0.32.0"
    finally:
        worker.close()
    assert "the port is taken" in (tmp_path / "launches/01-no-speculation.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause", "tries"),
    [("crash", "MemoryError: no room for the draft", 2), ("idle", "it drafted nothing", 1)],
)
def test_a_launch_that_fails_keeps_its_log_and_is_not_cached(
    fault, cause, tries, study_file, tmp_path
):
    out = tmp_path / "out"
    assert run_study(study_file(flags={"fault": fault}), out, RunOptions()) == 0
    result, logs = StudyFolder(out).result(), sorted(out.glob("launches/*draft*.log"))
    assert (result.verdict, result.speedup.value, len(logs)) == ("no_speculation", None, tries)
    assert len(list(out.glob("cache/profile-*"))) == 1  # That is the target's.
    log = logs[-1]
    assert any(cause in note and str(log) in note for note in result.notes)
    assert log.read_text()


@pytest.mark.slow
def test_a_draft_that_failed_is_measured_by_the_next_run(study_file, tmp_path, monkeypatch):
    path, out = study_file({"k": 2}, flags={"step-seconds": 0.01}, launches=4), tmp_path / "out"
    for fault, drafts in (("idle", 0), ("", 1)):
        monkeypatch.setenv("STAND_IN_FAULT", fault)
        assert run_study(path, out, RunOptions()) == 0
        finalists = StudyFolder(out).result().exportable
        assert sum(each.speculates for each in finalists) == drafts


@pytest.mark.slow
def test_a_searched_flag_is_measured_and_changed_answers_disqualify(study_file, tmp_path):
    path = study_file({"k": 2}, flags={"fault": "lie", "step-seconds": [0.03, 0]})
    assert run_study(path, tmp_path / "out", RunOptions()) == 1
    result = StudyFolder(tmp_path / "out").result()
    assert (result.best["draft"], result.flags) == ("none", {"step-seconds": 0})
    assert [bool(each.equality.faults) for each in result.finalists] == [False, True] * 2
    assert result.changes == ["- step-seconds: 0.03", "+ step-seconds: 0"]


@pytest.mark.slow
@pytest.mark.skipif(core_count() < 2, reason="needs a core for each worker")
def test_each_ray_worker_pairs_the_finalist_with_baselines_of_its_own(study_file, tuner, tmp_path):
    path, folder = study_file({"k": 2}), StudyFolder(tmp_path / "out")
    path.write_text(path.read_text() + "cluster: {cores: 1, gpus: 0, workers: 2}\n")
    driver = tuner("run", path, "--out", folder.path, "--ray", "local")
    said = driver.communicate(timeout=900)[0]
    assert driver.returncode == 0, said
    measured = folder.read(f"studies/{folder.result().study}/rounds.json", Measurements)
    blocks = Counter((each.worker, each.block) for each in measured.rounds[:4])
    assert (list(blocks.values()), len({worker for worker, _ in blocks})) == ([2, 2], 2)
    assert all(each.closing and each.runs.keys() == {0, 1} for each in measured.rounds)
    assert measured.finalists[1].equality.identical == 3 * len(measured.rounds)


def test_a_hanging_launch_is_ended_at_the_time_limit(study_file, toys):
    study = Study.load(study_file(flags={"fault": "hang"}, timeout=1))
    base, worker = base_file(study), ExternalWorker(study.engine)
    with pytest.raises(LaunchError, match="not ready after 1 s"):
        worker.start(base, base.tuned(study.base_config.replace(draft=toys.draft), {}))
    assert children()
    worker.close()
    assert not children()


def test_a_missing_program_or_another_model_is_refused(study_file, tmp_path):
    with pytest.raises(UserError, match="no program `no-such-engine`"):
        run_study(study_file(command="no-such-engine"), tmp_path / "out", RunOptions())
    (tmp_path / "base.yaml").write_text("model: other/model")
    with pytest.raises(UserError, match="it serves other/model"):
        run_study(study_file(base="base.yaml"), tmp_path / "out", RunOptions())


def accepted_runs(hits, k):
    runs, position = [], 1
    while position + k < len(hits):
        runs.append(int(np.cumprod(hits[position : position + k]).sum()))
        position += runs[-1] + 1
    return runs


@pytest.mark.parametrize("k", [1, 2, 4, 6])
def test_counts_at_the_largest_k_predict_a_smaller_one(k):
    """On text with easy and hard stretches, where no single chance per token would do."""
    rng = np.random.default_rng(0)
    hits = rng.random(40_000) < np.repeat(rng.choice([0.5, 0.97], 2000), 20)
    (likely,) = synthesize_hits(
        np.bincount(accepted_runs(hits, 8)), 8, [len(hits)], cut_short=False
    )
    true, predicted = (1 + np.mean(accepted_runs(each, k)) for each in (hits, likely))
    assert predicted == pytest.approx(true, rel=0.03)


@given(st.lists(st.tuples(st.integers(1, 6), st.integers(0, 6)), min_size=1))
def test_counters_keep_every_total_that_the_engine_gave(steps):
    drafted, accepted = [k for k, _ in steps], [min(step) for step in steps]
    counts = {("drafts", 0): len(steps), ("draft_tokens", 0): sum(drafted)}
    counts |= {("accepted_tokens", 0): sum(accepted)}
    counts |= {("accepted_at", at): sum(n > at for n in accepted) for at in range(6)}
    counters = read_counters(Reading(Counter(counts)), 6)
    assert (counters.drafts, counters.draft_tokens) == (len(steps), sum(drafted))
    assert counters.by_accepted[:7] == np.bincount(accepted, minlength=7).tolist()
    assert np.all(np.less_equal(counters.accepted_per_position, counters.drafted_per_position))


@pytest.mark.parametrize(
    ("page", "hit_rate", "by_position"),
    [
        (
            "vllm:prefix_cache_queries_total 100\nvllm:prefix_cache_hits_total 42\n"
            "vllm:spec_decode_num_drafts_total 10\nvllm:spec_decode_num_draft_tokens_total 20\n"
            "vllm:spec_decode_num_accepted_tokens_total 9\n"
            'vllm:spec_decode_num_accepted_tokens_per_pos_total{position="0"} 7\n'
            'vllm:spec_decode_num_accepted_tokens_per_pos_total{position="1"} 2\n',
            0.42,
            [0.7, 0.2],
        ),
        (
            "sglang:spec_verify_calls_total 10\nsglang:spec_num_draft_tokens 3\n"
            "sglang:generation_tokens_total 20\nsglang:num_requests_total 1\n",
            None,
            None,
        ),
    ],
)
def test_a_figure_that_was_not_read_is_null(page, hit_rate, by_position):
    (reading,) = parse_page(page).values()
    run = Run([], 0, 1, read_counters(reading, 2), unread=unread_figures(reading))
    assert run.counters.accepted_tokens == pytest.approx(9, abs=1)
    assert ("cache_hit_rate" in run.unread) == (hit_rate is None)
    assert summarise([run], [])["cache_hit_rate"] == (hit_rate or 0)
    assert acceptance_by_position(EngineConfig(target="t", draft="d", k=2), [run]) == by_position


def test_a_step_is_timed_through_bursts_and_a_stall():
    steps = np.cumsum([0.1] * 4 + [0.3] + [0.1] * 5)
    times = [step + token * 1e-4 for step in steps for token in range(4)]
    assert step_seconds([StreamedReply(0, times, tokens=40)]) == pytest.approx(0.1, rel=0.01)


@pytest.mark.parametrize("seed", range(5))
def test_single_prompts_tell_what_a_batch_of_short_ones_costs(seed):
    def prefill(count, size):
        return StepLoad(
            count, count * size, 0, (0,) * count, (), count * size, count * size**2 // 2, 0, 0
        )

    noise = np.random.default_rng(seed).normal(1, 0.03, 16)
    loads = [prefill(1, 8 << shift) for shift in range(7)]
    loads += [steady_load(1 << shift, 0, 50) for shift in range(5)]
    timings = [
        Timing(load, "none", 256, (((0, 1, 2, 3), factor * (0.05 + 0.005 * max(load.rows, 16))),))
        for load, factor in zip(loads, noise, strict=False)
    ]
    timer = CostModel.fit(timings, padded=False, opaque=True).timer("none", 256)
    assert sum(timer(prefill(16, 32))) == pytest.approx(2.61, rel=0.1)


def test_differences_are_a_fault_only_beyond_what_two_baselines_show():
    def pairs(parting_at):
        return [([0] * 64, [0] * parting_at + [1] * (64 - parting_at))] * 20

    assert equality.compare(pairs(3), pairs(64)).faults == 20
    assert equality.compare(pairs(3), pairs(4)).faults == 0
    assert equality.compare(pairs(50), pairs(64)).faults == 0


def test_a_correction_slows_a_draft_only_while_it_drafts():
    predictor = world()
    (window,) = predictor.windows(predictor.study.workload.loads[0])
    record, costs = predictor.simulator.record, predictor.simulator.costs

    def seconds(k, corrections):
        policy = ExternalPolicy(4096, {"d": 10**5}, 16, True, False, corrections=corrections)
        config = predictor.base.replace(draft="d", k=k)
        return Simulator(record, costs, {}, False, policy).run(config, window).seconds

    ratios = [seconds(k, {"none": 2, "d": 3}) / seconds(k, {}) for k in (0, 4)]
    assert ratios == pytest.approx([2, 3])


@pytest.mark.parametrize(("ahead", "first", "passes"), [(True, False, 4), (False, True, 1)])
def test_replay_follows_the_engines_policy(ahead, first, passes):
    predictor = world(workload={"concurrency": 4})
    policy = ExternalPolicy(4096, {"none": 10**5, "d": 10**5}, 16, ahead, first)
    simulator = Simulator(predictor.simulator.record, predictor.simulator.costs, {}, False, policy)
    steps, (load,) = [], predictor.study.workload.loads
    run = simulator.run(
        predictor.base.replace(draft="d", k=4),
        predictor.windows(load)[0],
        lambda step, outcome: steps.append(({w.uncomputed > 1 for w in step}, outcome.seconds[0])),
    )
    assert (run.failed, run.counters.catch_up_tokens) == (0, 0)
    assert any(len(kinds) == 2 for kinds, _ in steps) != first  # prefill beside decoding
    # The first step reads four prompts: 80 rows, or 41 ms of the draft's. Further passes take 5.
    assert steps[0][1] == pytest.approx(0.041 + (passes - 1) * 0.005, abs=0.001)
