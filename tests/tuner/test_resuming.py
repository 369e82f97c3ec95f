"""A second `tuner run` in a folder: what it reuses, what it renews, and what it never loses."""

import json
import os
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from runtime import EngineConfig, UserError
from runtime.models.checkpoint import Checkpoint
from tests.conftest import ROOT
from tuner.backends.builtin.backend import BuiltinBackend
from tuner.backends.builtin.worker import BuiltinWorker
from tuner.commands.export import export_study
from tuner.commands.monitoring import write_monitoring
from tuner.commands.options import RunOptions
from tuner.commands.run import run_study
from tuner.measure.loop import ConfirmLoop
from tuner.report.html import write_report
from tuner.search.trials import read_trials
from tuner.storage.files import yaml_text
from tuner.storage.folder import StudyFolder
from tuner.workload.runs import Served

FORMAT_1 = Path(__file__).with_name("format-1")  # Both were made by commit 2e90038.


class Folder:
    """Studies on toy models in which every step counts as 1 ms, so that a draft clearly pays."""

    def __init__(self, toys, path):
        self.toys, self.path, self.store = toys, path / "out", StudyFolder(path / "out")
        self.probe = 0.1

    def run(self, search=None, **changes):
        study = {"target": self.toys.target, "memory": "16MiB", "budget": "10m"}
        study["workload"] = {"max_tokens": 16, "record": 6, "requests": 2}
        study["search"] = {"draft": self.toys.draft, "k": [2, 3], "trials": 6, "rounds": 6}
        study["search"] |= {"finalists": 1, "prefill_chunk": 128, **(search or {})}
        file = self.path.with_name("study.yaml")
        file.write_text(yaml_text(study | changes))
        self.status = run_study(file, self.path, RunOptions())
        return self.store.result()

    def cached(self, kind):
        return set(self.path.glob(f"cache/{kind}-*"))

    def published(self):
        return [(self.path / name).read_bytes() for name in ("result.json", "tuned.yaml")]


@pytest.fixture
def folder(toys, tmp_path, monkeypatch):
    made, measure = Folder(toys, tmp_path), BuiltinWorker.measure

    def by_steps(worker, config, window):
        run = measure(worker, config, window)
        scale = 0.001 * run.counters.steps / run.seconds
        run.served = [Served(*(at * scale for at in each[:3]), each.tokens) for each in run.served]
        run.seconds *= scale
        return run

    monkeypatch.setattr(BuiltinWorker, "measure", by_steps)
    monkeypatch.setattr(BuiltinBackend, "probe", lambda _: made.probe)
    return made


def notes(result):
    return " ".join(result.notes)


def test_timings_are_reused_only_while_the_engine_is_as_fast(folder):
    first = folder.run()
    records, profiles = folder.cached("record"), folder.cached("profile")
    assert (first.verdict, "Reused" in notes(first)) == ("speculate", False)

    folder.probe = 0.11
    same = folder.run()
    assert (same.speedup, same.measured_at) == (first.speedup, first.measured_at)
    assert "at 0.91x its speed of" in notes(same)
    assert all(what in notes(same) for what in ("answers from", "timings from", "rounds from"))
    assert folder.cached("profile") == profiles

    folder.probe = 0.135
    slower = folder.run()
    assert slower.measured_at > first.measured_at
    assert "timed again" in notes(slower)
    assert "the engine or its speed has changed" in notes(slower)
    assert len(folder.cached("profile")) == 2 * len(profiles)
    assert folder.cached("record") == records


def test_a_profile_is_taken_again_for_larger_steps(folder):
    folder.run({"prefill_chunk": 32, "rounds": 3}, max_batch=4)
    folder.run({"prefill_chunk": [32, 512], "rounds": 3}, max_batch=4)
    folder.run({"prefill_chunk": [32, 512], "rounds": 3}, max_batch=16)
    assert len(folder.cached("profile")) == 3 * 2


def test_asking_for_more_gives_more(folder):
    ks = {"k": [1, 2, 3, 4, 5]}
    first = folder.run(ks | {"trials": 1})
    assert first.verdict == "speculate"  # One trial is no reason to rule a draft out.
    wider = folder.run(ks | {"trials": 30, "finalists": 4})
    assert (wider.study, wider.trials >= 30) == (first.study, True)
    assert len(wider.finalists) > len(first.finalists)
    assert all(finalist.rounds >= 3 for finalist in wider.finalists)
    rounds = wider.finalists[0].rounds
    longer = folder.run(ks | {"trials": 30, "finalists": 4, "rounds": 40})
    assert longer.finalists[0].rounds > rounds


def test_a_pause_in_a_round_is_dropped_redone_and_counted(folder, monkeypatch):
    measure, pauses = BuiltinWorker.measure, [55]

    def paused(worker, config, window):
        run = measure(worker, config, window)
        if pauses:
            run.seconds += pauses.pop()
            run.served[-1] = run.served[-1]._replace(finished=run.seconds)
        return run

    monkeypatch.setattr(BuiltinWorker, "measure", paused)
    result = folder.run(budget="60s")
    assert (result.verdict, result.speedup.high < 5) == ("speculate", True)
    assert "Dropped and measured again" in notes(result)


def interrupt(*_):
    raise KeyboardInterrupt


def refuse(*_):
    raise UserError("Refused.")


def test_a_finished_result_outlives_runs_that_fail_stop_or_measure_nothing(
    folder, monkeypatch, tmp_path, capsys
):
    finished = folder.run()
    files = folder.published()
    for where in ("answer", "measure"):
        with monkeypatch.context() as patch:
            patch.setattr(BuiltinWorker, where, interrupt)
            folder.run(seed=1)
        assert (folder.status, folder.published()) == (130, files)
    folder.run(seed=2, budget="1ms")
    said = capsys.readouterr().out
    assert "the `budget` ran out before a round" in said
    assert "the study was interrupted before a round" in said
    assert said.count("stay as they were") == 3

    monkeypatch.setattr(BuiltinWorker, "answer", refuse)
    with pytest.raises(UserError, match="Refused"):
        folder.run(seed=3)
    assert (folder.published(), folder.store.result()) == (files, finished)
    export_study(folder.path, "vllm", tmp_path / "v.yaml", unverified=True)
    assert "95% interval" in (tmp_path / "v.yaml").read_text()
    assert "Speculate" in write_report(folder.path, tmp_path / "r.html", False).read_text()
    write_monitoring(tmp_path, folder.path)


def test_a_verdict_that_an_unconfirmed_one_replaces_is_kept_beside_it(folder):
    folder.run()
    files = folder.published()
    later = folder.run({"rounds": 3}, slo={"e2e_p99": "1h"})
    assert (later.verdict, later.winner.slo) == ("unconfirmed", {"e2e_p99": "unknown"})
    assert later.rounds_to_settle > 140  # A p99 takes 299 requests, at two in a round.
    assert [
        (folder.path / "previous" / x).read_bytes() for x in ("result.json", "tuned.yaml")
    ] == files


@pytest.mark.parametrize(("round_seconds", "joins"), [(0.001, True), (70, False)])
def test_a_new_leader_joins_only_if_a_verdict_stays_in_reach(
    round_seconds, joins, folder, monkeypatch
):
    leader = {"draft": "none", "prefill_chunk": 32, "verify_chunk": 16}
    monkeypatch.setattr("tuner.study.confirm.new_leaders", lambda *_: [leader])
    monkeypatch.setattr(
        ConfirmLoop, "_round_seconds", lambda _, active: dict.fromkeys(active, round_seconds)
    )
    result = folder.run({"prefill_chunk": [32, 512], "rounds": 3})
    assert any(leader.items() <= f.config.items() for f in result.finalists) == joins
    assert min(finalist.rounds for finalist in result.finalists) >= 3
    assert ("`budget` left no room to measure 1 more config" in notes(result)) != joins


def truncate(path):
    path.write_bytes(path.read_bytes()[:5000])


def changing(statement):
    def change(path):
        with closing(sqlite3.connect(path)) as database, database:
            assert database.execute(statement).rowcount

    return change


@pytest.mark.parametrize(
    "spoil",
    [
        truncate,
        lambda path: path.write_bytes(path.read_bytes().replace(b"CREATE", b"CRE\xb1TE")),
        changing("UPDATE trial_user_attributes SET value_json = replace(value_json, '}}', '}!')"),
        changing("UPDATE trial_user_attributes SET value_json = replace(value_json, 'ore', 'oxe')"),
        changing("UPDATE trial_user_attributes SET value_json = CAST(x'7bff7d' AS TEXT)"),
    ],
)
def test_a_damaged_database_gets_one_line_that_says_what_to_delete(spoil, folder, tmp_path):
    first = folder.run({"rounds": 3})
    spoil(folder.store.database)
    advice = r"^\S*study\.db is damaged\. Delete it[^\n]*$"
    with pytest.raises(UserError, match=advice):
        folder.run({"rounds": 3})
    with pytest.raises(UserError, match=advice):
        write_report(folder.path, tmp_path / "r.html", False)
    folder.store.database.unlink()
    assert folder.run({"rounds": 3}).measured_at == first.measured_at


@pytest.fixture(params=["builtin", pytest.param("vllm", marks=pytest.mark.slow)])
def stored(request, toys, tmp_path, monkeypatch):
    """A format 1 folder, on what looks like the machine and the models that made it."""
    path = Path(shutil.copytree(FORMAT_1 / request.param, tmp_path / "out"))
    result = StudyFolder(path).result()
    (tmp_path / "toys").symlink_to(Path(toys.target).parent)
    program = tmp_path / "vllm"
    program.write_text(f'#!/bin/sh\nexec {sys.executable} {ROOT}/tests/tuner/stand_in.py "$@"')
    program.chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(Checkpoint, "revision", property(lambda x: result.revisions[x.name]))
    monkeypatch.setattr(
        "tuner.backends.builtin.worker.describe_hardware", lambda _: result.hardware
    )
    monkeypatch.setattr("tuner.backends.builtin.worker.version", result.versions.get)
    monkeypatch.setattr("tuner.backends.external.worker.gpus", lambda _: [])
    monkeypatch.setattr("tuner.backends.external.worker.core_count", lambda: 2)
    monkeypatch.setattr(
        "tuner.backends.external.worker.processor_name", lambda: result.hardware[:-9]
    )
    monkeypatch.setattr("tuner.backends.external.setup._model_config", lambda *_: {})
    return path


def test_a_format_1_folder_opens_exports_reports_and_resumes(stored, tmp_path, capsys):
    folder, written = StudyFolder(stored), json.loads((stored / "result.json").read_text())
    old = folder.result()
    assert old.model_dump(mode="json", exclude_unset=True) == written
    assert EngineConfig.load(folder.tuned) == EngineConfig.parse(old.best)
    trials = read_trials(folder, old.study)
    assert len(trials) == old.trials

    export_study(stored, "vllm", tmp_path / "v.yaml", unverified=old.engine != "vllm")
    exported = (tmp_path / "v.yaml").read_text()
    assert f"{old.speedup.low:.2f} to {old.speedup.high:.2f}" in exported
    assert "An earlier release judged this" in exported
    assert ("num_speculative_tokens: 3" in exported) == (old.verdict == "speculate")
    assert (
        f"{old.speedup.value:.2f}x" in write_report(stored, tmp_path / "r.html", True).read_text()
    )
    write_monitoring(tmp_path, stored)

    file, text = tmp_path / "elsewhere" / "s.yaml", (FORMAT_1 / f"{old.engine}.yaml").read_text()
    file.parent.mkdir()
    file.write_text(text.replace("trials: 8", "trials: 14"))
    assert run_study(file, stored, RunOptions()) == 0
    new, said = folder.result(), capsys.readouterr()
    assert read_trials(folder, old.study)[: len(trials)] == trials
    assert (new.study, new.finalists[0].rounds >= 3) == (old.study, True)
    assert (new.trials >= 14) == (old.engine == "builtin")  # The other's space is used up.
    assert "so they are measured again" in notes(new)
    assert ("Recording" in said.err) == (old.engine == "vllm")  # Those records name no version.
