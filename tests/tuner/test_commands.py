"""Whole studies and the other commands, on the toy models."""

import json
import signal

import httpx
import pytest
import torch

from runtime import Engine, EngineConfig, UserError
from runtime.ports import free_port
from runtime.sampling import methods
from tests.helpers import GREEDY, eventually
from tuner.backends.builtin import equality
from tuner.backends.builtin.backend import BuiltinBackend
from tuner.backends.builtin.worker import BuiltinWorker
from tuner.commands.bench import bench_config
from tuner.commands.options import RunOptions
from tuner.commands.run import run_study
from tuner.commands.verify import verify_config
from tuner.search.trials import read_trials
from tuner.storage.files import replace_file, yaml_text
from tuner.storage.folder import StudyFolder


@pytest.fixture
def study_file(toys, tmp_path):
    def write(**changes):
        study = {"target": toys.target, "memory": "16MiB", "budget": "10m"}
        workload = {
            "max_tokens": 16,
            "record": 6,
            "requests": 4,
            "concurrency": 2,
            "temperature": 0.7,
        }
        search = {"draft": ["none", "ngram", toys.draft], "trials": 30, "rounds": 3}
        workload |= changes.pop("workload", {})
        search |= changes.pop("search", {})
        path = tmp_path / "study.yaml"
        path.write_text(yaml_text(study | {"workload": workload, "search": search} | changes))
        return path

    return write


def status(out):
    return StudyFolder(out).status()


def stamps(out, kind="*"):
    return {path: path.stat().st_mtime_ns for path in out.glob(f"cache/{kind}-*")}


def test_a_study_ends_with_a_measured_winner_that_serves(study_file, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(BuiltinBackend, "probe", lambda _: 0.1)  # The machine keeps its speed.
    out = tmp_path / "out"
    assert run_study(study_file(price_per_hour=2), out, RunOptions()) == 0
    result = json.loads((out / "result.json").read_text())
    assert (result["verdict"] != "infeasible", result["stopped_by"]) == (True, "rounds")
    assert result["speedup"]["low"] < result["speedup"]["value"] < result["speedup"]["high"]
    assert result["trials"] >= 30
    assert result["best"] in [finalist["config"] for finalist in result["finalists"]]
    baseline, *others = result["finalists"]
    assert baseline["config"]["draft"] == "none"
    for finalist in (f for f in others if f["config"]["draft"] != "none"):
        assert min(finalist["predicted"], finalist["measured"]) > 0
        assert finalist["equality"]["identical"] == finalist["equality"]["compared"] >= 12
    cost = result["measured_cost_per_million_tokens"]["baseline"]
    assert cost in [pytest.approx(2e6 / 3600 / f["measured"]) for f in result["finalists"]]
    config = EngineConfig.load(out / "tuned.yaml")
    assert config == EngineConfig.parse(result["best"])
    assert len(Engine(config).generate(["hi"], GREEDY)[0].tokens) > 0
    said = capsys.readouterr().out
    unconfirmed = result["verdict"] == "unconfirmed"
    assert ("Next: raise `search" if unconfirmed else f"Next: tuner serve {out}/tuned.yaml") in said
    assert "95% interval" in said
    assert "verify_chunk: 256 (no value is predicted to matter" in said

    # A new SLO, load and search space reuse records and profiles, and start their own trials.
    before = stamps(out, "profile")
    changed = study_file(slo={"ttft_p50": "1us"}, workload={"concurrency": 3}, search={"k": [2, 3]})
    assert run_study(changed, out, RunOptions()) == 0
    second = StudyFolder(out).result()
    said = capsys.readouterr()
    assert (stamps(out, "profile"), second.verdict) == (before, "infeasible")
    assert ("Nothing meets this SLO" in said.out, "Recording" in said.err) == (True, False)
    assert len(read_trials(StudyFolder(out), result["study"])) == result["trials"]
    trials = read_trials(StudyFolder(out), second.study)
    assert {trial.knobs["k"] for trial in trials if isinstance(trial.knobs["k"], int)} <= {2, 3, 4}


def test_a_study_of_a_trace_and_a_rate_with_two_objectives(study_file, tmp_path, capsys):
    rows = [f"{index / 100},{300 + index % 7 * 40},{4 + index % 9}" for index in range(300)]
    (tmp_path / "t.csv").write_text(
        "\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *rows, "4,5000,1"])
    )
    loads = {"concurrency": [], "rate": 50, "trace": "t.csv"}
    path = study_file(
        workload=loads,
        slo={"e2e_p50": "1m"},
        objective=["latency", "goodput"],
        search={"trials": 8},
    )
    assert run_study(path, tmp_path / "out", RunOptions()) == 0
    result = StudyFolder(tmp_path / "out").result()
    assert list(result.winner.measured_figures) == ["50 requests/s", "trace t.csv"]
    assert all(set(point.predicted) == {"latency", "goodput"} for point in result.pareto)
    assert min(result.predicted_max_rate.values()) > 0
    assert "1 of the 301 requests in t.csv do not fit" in capsys.readouterr().out


@pytest.mark.slow
def test_kill_resume_ctrl_c_and_a_second_run(study_file, tmp_path, tuner):
    out, port = tmp_path / "out", free_port()
    path = study_file(search={"trials": 60, "rounds": 1000}, slo={"e2e_p99.9": "1h"})
    folder, first = StudyFolder(out), tuner("run", path, "--out", out)
    eventually(lambda: (s := status(out)) and s.study and len(read_trials(folder, s.study)) > 10)
    first.kill()
    first.wait()
    name, records = status(out).study, stamps(out, "record")
    trials = read_trials(folder, name)
    assert not status(out).running

    second = tuner("run", path, "--out", out, "--metrics-port", port)
    try:
        eventually(lambda: (s := status(out)).finalists and min(f.rounds for f in s.finalists) >= 3)
        with pytest.raises(UserError, match="Another `tuner run`"):
            run_study(path, out, RunOptions())
        assert (
            "specdec_spec_decode_num_drafts_total"
            in httpx.get(f"http://127.0.0.1:{port}/metrics").text
        )
        second.send_signal(signal.SIGINT)
        said = second.communicate(timeout=120)[0]
    finally:
        second.kill()
    assert (second.returncode, "Recording" in said) == (130, False)
    assert records.items() <= stamps(out).items()
    assert read_trials(folder, name)[: len(trials)] == trials
    result = folder.result()
    assert (result.verdict, result.winner.unproven) == ("unconfirmed", ["e2e_p99.9"])
    assert result.winner.measured > 0


def test_a_budget_that_ends_first_is_unconfirmed_and_each_run_gets_further(study_file, tmp_path):
    out, path = tmp_path / "out", study_file(budget="1ms")
    for done in (1, 2):
        assert run_study(path, out, RunOptions()) == 0
        assert len(list(out.glob("cache/record-*"))) == done
    result = StudyFolder(out).result()
    assert (result.verdict, result.best["draft"], result.speedup.value) == (
        "unconfirmed",
        "none",
        None,
    )


def test_a_full_disk_is_a_clear_error_that_loses_nothing(tmp_path):
    replace_file(tmp_path / "result.json", b"old")
    (tmp_path / ".result.json.partial").symlink_to("/dev/full")
    with pytest.raises(UserError, match="No space left"):
        replace_file(tmp_path / "result.json", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_bad_study_is_refused_before_torch_loads(tuner, tmp_path):
    (tmp_path / "s.yaml").write_text("target: m\nworkload: {prompts: missing.txt}")
    process = tuner("run", tmp_path / "s.yaml", cwd=tmp_path, env={"PYTHONPROFILEIMPORTTIME": "1"})
    said = process.communicate()[0]
    assert (process.returncode, "| torch" in said, "Traceback" in said) == (2, False, False)
    assert "Error: Cannot read" in said


def accept_everything(keeps, k):
    return k.long()


def test_a_study_exports_nothing_that_changes_answers(
    study_file, toys, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(methods, "leading_run", accept_everything)
    assert (
        run_study(study_file(search={"draft": toys.useless}), tmp_path / "out", RunOptions()) == 1
    )
    assert EngineConfig.load(tmp_path / "out" / "tuned.yaml").draft == "none"
    assert "DISQUALIFIED" in capsys.readouterr().out


@pytest.fixture
def config_file(base, toys, tmp_path):
    def write(**changes):
        (tmp_path / "c.yaml").write_text(
            yaml_text(base.replace(**{"draft": toys.draft} | changes).as_dict())
        )
        return tmp_path / "c.yaml"

    return write


def verify(path, capsys, floor=0):
    return verify_config(path, None, 4, 16, floor, as_json=True), json.loads(
        capsys.readouterr().out
    )


def test_verify_passes_checks_a_floor_and_finds_a_fault(config_file, toys, capsys, monkeypatch):
    code, report = verify(config_file(k={1: 4, 3: 0}), capsys)
    assert (code, report["greedy"]["identical"], report["seeded"]["identical"]) == (0, 4, 4)
    assert report["acceptance_rate"] > 0.2
    assert "seeded" not in verify(config_file(verification="block"), capsys)[1]
    assert verify(config_file(draft=toys.useless), capsys, floor=0.2)[0] == 1
    monkeypatch.setattr(methods, "leading_run", accept_everything)
    code, report = verify(config_file(draft=toys.useless), capsys)
    first = report["greedy"]["differences"][0]
    assert (code, first["position"], first["fault"]) == (1, 2, True)
    assert first["margin"] > 100 * first["tolerance"]


def test_a_near_tie_is_told_from_a_fault_by_the_dtype(base, worker):
    """A bias brings the runner-up to 0.05 of the winner: rounding in bf16, and not in fp32."""
    asked = GREEDY.replace(max_tokens=1, logprobs=2, logprobs_mode="raw_logits")
    rough = BuiltinWorker(base.replace(dtype="bfloat16"), [], 64)
    rough.load()
    for engine, fault in ((worker.engine, True), (rough.engine, False)):
        (first, high), (second, low) = engine.generate([[1, 2]], asked)[0].reports[0].top
        close = GREEDY.replace(logit_bias={second: high - low - 0.05})
        difference = equality.compare(engine, [1, 2], close, [first], [second])
        slack = 0.1 if torch.cuda.is_available() else 1e-4
        assert (difference.margin, difference.fault) == (pytest.approx(0.05, abs=slack), fault)


def test_bench_measures_each_load(config_file, study_file, capsys):
    bench_config(config_file(), study_file(workload={"rate": 50}), as_json=True)
    loads = json.loads(capsys.readouterr().out)["loads"]
    assert list(loads) == ["2 at a time", "50 requests/s"]
    assert all(
        figures["requests"] == 4 and figures["acceptance_length"] > 1 for figures in loads.values()
    )
